"""BERTScore beside the values that its authors publish for their example. It downloads 1.4 GB of weights.

python benchmarks/bertscore.py DATA/scorers/bertscore
"""

import sys
from pathlib import Path

from vltk.stages.score.bertscore import bertscore

PUBLISHED = (95.7378, 96.1325, 95.9333, 74.7044, 77.0484, 75.9045)

if __name__ == "__main__":
    texts, truths = (Path(sys.argv[1], name).read_text().splitlines() for name in ("hyps.txt", "refs.txt"))
    found = bertscore("FacebookAI/roberta-large", texts, [[text] for text in truths]).scores
    for (name, ours), theirs in zip(found.items(), PUBLISHED, strict=True):
        print(f"{name:22} {ours:.4f}, published {theirs:.4f}")
