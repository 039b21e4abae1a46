"""Systems that follow an instruction through a building."""

from vltk.systems.entry import DESCRIPTION, Entry

FOUR_VIEWS = {"features": "grid", "grid": "1x4", "crops": True}  # as a panorama of `shapes-world` has

SYSTEMS = {
    "prevalent": Entry(
        "navigation.prevalent",
        "features",
        "LXMERT over a panorama's views and their directions, with masked words and the next action",
        DESCRIPTION,
        departs="Its own losses belong to the task, and a GRU stands for EnvDrop's agent",
        task="navigation",
        extraction=FOUR_VIEWS,
    ),
    "vln-bert": Entry(
        "navigation.vln_bert",
        "features",
        "ViLBERT that scores a whole path against an instruction",
        DESCRIPTION,
        departs="It chooses among shortest paths, not a follower's beams, and reads views, not regions",
        task="navigation",
        parameters=236,  # ViLBERT's
        extraction=FOUR_VIEWS,
    ),
    "recurrent-vln-bert": Entry(
        "navigation.recurrent_vln_bert",
        "features",
        "One BERT whose state token is fed back at each step, and whose attention is the policy",
        "from its description and its authors' code",
        departs="It is the variant on one stream, and its rewards leave out path fidelity",
        task="navigation",
        parameters=111,  # BERT's, and the projection of the views
        extraction=FOUR_VIEWS,
    ),
}
