"""A model as an ordinary Flax module, with no engine and no cache."""

from infire_jax.research.load import load_model
from infire_jax.research.model import Activations, Model

__all__ = ["Activations", "Model", "load_model"]
