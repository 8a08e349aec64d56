"""A model's arrays as one pytree."""

from typing import Any, NamedTuple

from flax import nnx

from jaxls.data.preprocessing import Normalization
from jaxls.models.layers import Classifier


class ModelVariables(NamedTuple):
    """All the arrays that prediction needs."""

    params: dict[str, Any]
    batch_stats: dict[str, Any]  # batch norm's running statistics
    frozen: dict[str, Any]  # all other variables, which training does not update
    normalization: Normalization

    @classmethod
    def from_model(cls, model: Classifier, normalization: Normalization) -> ModelVariables:
        """Extracts the variables of `model` as nested dictionaries."""
        params, batch_stats, frozen = map(nnx.to_pure_dict, nnx.state(model, nnx.Param, nnx.BatchStat, ...))
        return cls(params, batch_stats, frozen, normalization)

    def merge(self, graph: nnx.GraphDef[Any]) -> Any:
        """Returns the model that has the structure `graph` and these arrays."""
        return nnx.merge(graph, self.params, self.batch_stats, self.frozen)
