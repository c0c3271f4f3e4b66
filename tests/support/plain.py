"""Plain transformers checks an episode, with one uncached pass over it and its own logits processors."""

import pytest
import torch
import transformers

from hybridlink.episode import Text, Thought


def processed(logits, earlier, sampling, banned=()):
    """Return the log-probs that a token is drawn from, after the tokens `earlier`."""
    steps = [transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))]
    if sampling.temperature:
        steps += [transformers.TemperatureLogitsWarper(float(sampling.temperature))]
        steps += [transformers.TopKLogitsWarper(sampling.top_k)] if sampling.top_k else []
        steps += [transformers.TopPLogitsWarper(sampling.top_p)] if sampling.top_p < 1 else []
    logits = logits.double().index_fill(0, torch.tensor(banned, dtype=torch.long), -torch.inf)
    return transformers.LogitsProcessorList(steps)(torch.tensor([earlier]), logits[None])[0].log_softmax(-1)


@torch.no_grad()
def assert_follows_transformers(backbone, link, renderer, episode, sampling, tolerance=1e-3):
    """Check every token, log-prob, latent vector and sampled exit. `backbone` is as `from_pretrained` gives it."""
    embed, end = backbone.get_input_embeddings(), renderer.end_latent
    inputs, starts = [], []
    for segment in episode.segments:
        starts.append(sum(map(len, inputs)))
        if not isinstance(segment, Thought):
            inputs.append(embed(torch.tensor(segment.ids)))
            continue
        inputs += [segment.latents] if segment.steps else []
        inputs += [embed(torch.tensor([end]))] if segment.exit != "cut" else []
    hidden = backbone.base_model(inputs_embeds=torch.cat(inputs)[None]).last_hidden_state[0]
    logits, earlier = backbone.get_output_embeddings()(hidden)[:, : renderer.size], []
    for start, segment in zip(starts, episode.segments, strict=True):
        if isinstance(segment, Thought):
            if segment.steps:
                expected = link(hidden[start - 1 :][: segment.steps])
                torch.testing.assert_close(segment.latents, expected, atol=tolerance, rtol=0)
            choices = segment.steps + (segment.exit == "anchor")
            leave = (logits[start - 1 :][:choices].double() / (sampling.temperature or 1)).softmax(-1)[:, end]
            chosen = torch.where(torch.arange(choices) < segment.steps, 1 - leave, leave)
            expected = chosen[choices - len(segment.logprobs) :].tolist()
            assert torch.tensor(segment.logprobs).exp().tolist() == pytest.approx(expected, abs=tolerance)
            earlier.append(end)
            continue
        for offset, token in enumerate(segment.ids):
            if isinstance(segment, Text):
                banned = [
                    anchor for bit, anchor in enumerate(renderer.anchors) if segment.logit_mask[offset] >> bit & 1
                ]
                logprobs = processed(logits[start + offset - 1], earlier, sampling, banned)
                assert segment.logprobs[offset] == pytest.approx(logprobs[token].item(), abs=tolerance)
                assert sampling.temperature or logprobs[token] > logprobs.max() - tolerance
            earlier.append(token)
