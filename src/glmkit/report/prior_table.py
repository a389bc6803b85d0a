"""The table of a Bayesian fit's priors."""

from glmkit.errors import format_list
from glmkit.inference.labeled_estimates import build_label_column
from glmkit.inference.posterior import Posterior
from glmkit.report.table import Table

_MAX_LISTED_NAMES = 4


def build_priors_table(posterior: Posterior) -> Table:
    """Tabulate the prior of each parameter, and whether it is the default."""
    entries = posterior.priors.entries
    proper_entries = [entry for entry in entries if entry.prior.is_proper]
    notes = []
    if names := [entry.name for entry in proper_entries if entry.is_centered]:
        subject = "prior of {} applies" if len(names) == 1 else "priors of {} apply"
        listed = format_list(names, _MAX_LISTED_NAMES)
        notes.append(f"The {subject.format(listed)} with every column at its mean.")
    if any(entry.is_log_scale and not entry.prior.is_positive for entry in proper_entries):
        notes.append("The prior of a positive parameter is truncated at zero.")
    columns = {
        "term": build_label_column([entry.name for entry in entries]),
        "prior": build_label_column([f"{entry.prior:.4g}" for entry in entries]),
        "source": build_label_column(
            ["default" if entry.is_default else "given" for entry in entries]
        ),
    }
    return Table(columns, title="Priors", notes=notes)
