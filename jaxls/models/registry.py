"""The registry of model families that `--model` selects from."""

from jaxls.errors import make_unknown_name_error
from jaxls.models import mlp, pretrained, resnet, speednet, stored_run, user_module
from jaxls.models.spec import ModelFamily, ModelRequest, ModelSpec

# The first matching family is used.
MODEL_FAMILIES: dict[str, ModelFamily] = {
    "speednet": speednet.FAMILY,
    "resnet": resnet.FAMILY,
    "mlp": mlp.FAMILY,
    "stored_run": stored_run.FAMILY,
    "pretrained": pretrained.FAMILY,
    "user_module": user_module.FAMILY,
}


def list_model_names() -> list[str]:
    """Returns the names of the built-in models."""
    return [name for family in MODEL_FAMILIES.values() for name in family.names]


def find_model_family(name: str) -> ModelFamily:
    """Returns the family that matches `name`, a value of `--model`, or raises `InputError`."""
    for family in MODEL_FAMILIES.values():
        if family.matches(name):
            return family
    raise make_unknown_name_error("--model", name, list_model_names())


def find_request_family(request: ModelRequest) -> ModelFamily:
    """Like `find_model_family`, but a stored architecture takes precedence, because a path's content may change."""
    architecture, family = request.architecture, find_model_family(request.name)
    if architecture and family in (stored_run.FAMILY, pretrained.FAMILY):
        return stored_run.FAMILY if stored_run.SOURCE_KEY in architecture else pretrained.FAMILY
    return family


def create_model_spec(request: ModelRequest) -> ModelSpec:
    """Resolves `request` with its family, which may read or download pretrained files."""
    return find_request_family(request).create_spec(request)
