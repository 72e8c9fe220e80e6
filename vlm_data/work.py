"""An estimate of a sample's compute, from the sizes in the model's config."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple


class Tower(NamedTuple):
    width: int
    layers: int
    patches_per_cell: int  # a cell's patches attend to each other
    whole_image_layers: int  # in these, so do all cells of an image


class WorkModel(NamedTuple):
    """Multiplications in a forward pass. Whole numbers, so that every machine gets the same estimate."""

    per_token: int
    per_token_pair: int
    per_cell: int
    per_cell_pair: int

    @classmethod
    def of(cls, language: Mapping[str, Any], tower: Tower) -> WorkModel:
        """Sizes that the config lacks are those of a 3B model."""
        width, layers = language.get("hidden_size") or 2048, language.get("num_hidden_layers") or 36
        experts = (language.get("moe_intermediate_size") or 0) * (language.get("num_experts_per_tok") or 0)
        inner = experts or language.get("intermediate_size") or 5 * width
        quadratic_layers = layers - (language.get("layer_types") or []).count("linear_attention")
        vocabulary = round(language.get("vocab_size") or 0, -4)  # adding a few tokens must not outdate a saved state
        per_patch = tower.layers * tower.width * (12 * tower.width + 2 * tower.patches_per_cell)
        return cls(
            per_token=width * (3 * layers * (width + inner) + vocabulary),
            per_token_pair=width * quadratic_layers,  # causal, so half of keys and values
            per_cell=per_patch * tower.patches_per_cell,
            per_cell_pair=2 * tower.width * tower.whole_image_layers,
        )

    def estimate(self, tokens: int, cells_per_image: Iterable[int]) -> int:
        """In language tokens. Attention is taken to stay within each sample, as flash attention's does."""
        vision = sum(cells * (self.per_cell + cells * self.per_cell_pair) for cells in cells_per_image)
        return tokens + (vision + tokens**2 * self.per_token_pair) // self.per_token
