"""Loading of saved fits."""

import io
import os
from typing import Any

from glmkit.api.arguments import validate_path
from glmkit.api.base import FitBase
from glmkit.api.fit import Fit
from glmkit.execution.threads import limit_blas_threads
from glmkit.families import Family, Link
from glmkit.io.provenance import Provenance, hash_files, record_provenance, track_provenance
from glmkit.store.fits import SavedFit, read_fit, translate_read_errors, write_fit


@track_provenance
def load(
    path: str | os.PathLike[str],
    *,
    family: Family | type[Family] | None = None,
    link: Link | None = None,
) -> Any:
    """Open a `Fit` or `BayesFit` that ``save`` wrote. The file holds no code, so none is run.

    Parameters
    ----------
    path
        The file.
    family, link
        Your own family or link, if the model has one. A function of your own in the formula must
        be given to `register_function` first.
    """
    validate_path(path)
    record_provenance(Provenance(model_files=hash_files([os.path.expanduser(path)])))
    with (
        limit_blas_threads(),
        translate_read_errors(f"'{os.fspath(path)}'"),
        open(os.path.expanduser(path), "rb") as file,
    ):
        return _build_fit(read_fit(file, family, link))


def encode_without_rows(fit: FitBase) -> bytes:
    """Return the content that `FitBase.save` writes with any groups, but with no provenance."""
    with limit_blas_threads():
        saved = fit._to_saved_fit(False)
        write_fit(buffer := io.BytesIO(), saved, False, Provenance(), with_groups=True)
    return buffer.getvalue()


def decode_fit(content: bytes, family: Family | None, link: Link | None) -> FitBase:
    """Return the fit that `load` would read from a file with this ``content``."""
    with limit_blas_threads(), translate_read_errors("the pickled fit"):
        return _build_fit(read_fit(io.BytesIO(content), family, link))


def _build_fit(saved: SavedFit) -> FitBase:
    fit_class: type[FitBase] = Fit
    if saved.model.estimator.is_bayesian:
        from glmkit.api.bayes_fit import BayesFit

        fit_class = BayesFit
    return fit_class(
        saved.model,
        saved.uncertainty,
        saved.notes,
        time_columns=saved.time_columns,
        saved_retransformation=saved.retransformation,
    )
