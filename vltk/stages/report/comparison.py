"""A comparison's report is the page that `vltk compare` writes."""

from vltk.reports.page import Page
from vltk.stages.compare.display import comparison_page, read_summary, variant_rows
from vltk.stages.report.subject import Rows, Subject
from vltk.store.artifact import Artifact


class Comparison(Subject):
    def page(self) -> Page:
        return comparison_page(Artifact.open(self.artifact.path))

    def rows(self) -> Rows:
        return variant_rows(read_summary(Artifact.open(self.artifact.path)))


SUBJECT = Comparison
