"""These functions add the four anchor tokens to a pretrained model."""

from typing import Any

import torch
from torch.nn import functional as F
from transformers import AddedToken

from hybridlink.markup import ANCHORS
from hybridlink.utils.console import log


def add_anchor_tokens(tokenizer: Any) -> dict[str, list[int]]:
    """Add the anchors that the tokenizer lacks, and return each with the ids that spelled it before."""
    missing = [anchor for anchor in ANCHORS if anchor not in tokenizer.get_added_vocab()]
    spellings = {anchor: tokenizer.encode(anchor, add_special_tokens=False) for anchor in missing}
    tokenizer.add_tokens(
        [AddedToken(anchor, special=True, normalized=False) for anchor in missing], special_tokens=True
    )
    if missing:  # Checkpoints without this key were trained with no reasoning channel around their think blocks.
        tokenizer.init_kwargs["hybridlink_channels"] = True
    return spellings


@torch.no_grad()
def add_missing_rows(backbone: Any, tokenizer: Any) -> None:
    """Give the mean row, which is never the best token, to added tokens beyond the table.

    Gemma 3 1B shares its tokenizer with the larger models, and has no row for their image token.
    """
    rows = len(backbone.get_input_embeddings().weight)
    beyond = [token for token, index in tokenizer.get_added_vocab().items() if index >= rows]
    if not beyond or len(beyond) != len(tokenizer) - rows:  # With ordinary tokens there, it is the wrong tokenizer.
        return
    log.info("The model has no embedding for %d added token(s), such as %s; they get the mean.", len(beyond), beyond[0])
    backbone.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    head = backbone.get_output_embeddings()
    for table in (backbone.get_input_embeddings().weight, head.weight, *[head.bias] * (head.bias is not None)):
        table[rows:] = table[:rows].mean(0, dtype=torch.float32)


@torch.no_grad()
def add_anchors(backbone: Any, tokenizer: Any) -> None:
    """Give each missing anchor a row as far from the mean row as real tokens are.

    Half of its direction comes from the pieces that spelled it. The other half is random: `<latent>` and `</latent>`
    share most pieces, and a row near the mean is slow to become the best token anywhere.
    """
    known = len(tokenizer)
    spellings = add_anchor_tokens(tokenizer)
    if len(tokenizer) > len(backbone.get_input_embeddings().weight):
        backbone.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    generator = torch.Generator().manual_seed(0)
    for table in dict.fromkeys([backbone.get_input_embeddings().weight, backbone.get_output_embeddings().weight]):
        centre = table[:known].mean(0, dtype=torch.float32)
        radius = (table[: known : max(1, known // 4096)] - centre).norm(dim=1).median()
        for anchor, pieces in spellings.items():
            meaning = F.normalize(table[pieces].float().mean(0) - centre, dim=0)
            noise = F.normalize(torch.randn(len(centre), generator=generator), dim=0).to(table.device)
            table[tokenizer.convert_tokens_to_ids(anchor)] = centre + radius * F.normalize(meaning + noise, dim=0)
