"""The plain pass that `token_logprobs` is compared with: a padded row for each sample, and all the logits."""

import torch
from support import random_prompts

SYSTEM, FIRST, SECOND = random_prompts(9, 14, 3, seed=1)
ANSWERS = random_prompts(7, 12, 1, 5, 6, 4, seed=2)
# Two groups under one system prompt, with an empty completion, one of a single token, and two that are the same.
# Then a later turn of the first sample, and a prompt of one token.
PROMPTS = [*[SYSTEM + FIRST] * 3, *[SYSTEM + SECOND] * 3, SYSTEM + FIRST + ANSWERS[0] + [5, 6], [7]]
COMPLETIONS = [ANSWERS[0], ANSWERS[1], [], ANSWERS[2], ANSWERS[3], ANSWERS[3], ANSWERS[4], ANSWERS[5]]


def padded(prompts, completions):
    rows = [torch.tensor(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return ids, (torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]).long()


def padded_pass(model, prompts=PROMPTS, completions=COMPLETIONS, temperature=1.0, candidates=None):
    """Logprobs and entropies."""
    ids, mask = (each.to(next(model.parameters()).device) for each in padded(prompts, completions))
    logits = model(input_ids=ids, attention_mask=mask, use_cache=False).logits.float() / temperature
    logprobs, entropies = [], []
    for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        own = logits[row, len(prompt) - 1 :][: len(completion)]
        entropies.append(-(own.softmax(1) * own.log_softmax(1)).sum(1))
        if candidates is not None:
            outside = torch.zeros_like(own, dtype=torch.bool)
            for line, listed in zip(outside, candidates[row], strict=True):
                line.fill_(bool(listed))[listed] = False
            own = own.masked_fill(outside, -torch.inf)
        logprobs.append(own.log_softmax(1)[range(len(completion)), completion])
    return tuple(torch.nn.utils.rnn.pad_sequence(each, batch_first=True) for each in (logprobs, entropies))


def loss_of(logprobs, entropies):
    """With another weight for each token, the padding included."""
    weights = torch.arange(logprobs.numel(), device=logprobs.device).view_as(logprobs).cos()
    return (weights * logprobs).sum() + (weights.flip(0) * entropies).sum() / 3


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    model.zero_grad()
    return found


def assert_same_gradients(got, expected, tolerance=1e-4):
    """One that is zero but for rounding, such as that of the keys' bias, is judged by the size of the others."""
    assert got.keys() == expected.keys()
    typical = torch.stack([each.float().norm() for each in expected.values()]).median()
    for name, each in expected.items():
        assert (got[name] - each).norm() <= tolerance * max(each.norm(), typical / 100), name
