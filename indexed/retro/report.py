"""A sample of a finished project as text, for `indexed retro` to show."""

from typing import Any

import numpy as np

from indexed.retro import RetroDataset


def decoded_chunks(dataset: RetroDataset, sample: int) -> list[dict[str, Any]]:
    """Each chunk's text, with the id and text of its neighbours. The id of a missing neighbour is -1."""
    item, project = dataset[sample], dataset.project

    def neighbor(number: int, tokens: np.ndarray) -> dict[str, Any]:
        return {"id": number, "text": project.gpt.decode(tokens[tokens != project.eod].tolist())}

    chunks = item["text"][:-1].reshape(-1, project.chunk_length)
    return [
        {
            "text": project.gpt.decode(tokens.tolist()),
            "neighbors": list(map(neighbor, ids[:, 0].tolist(), found)),
        }
        for tokens, ids, found in zip(chunks, item["neighbor_chunks"], item["neighbor_tokens"], strict=True)
    ]
