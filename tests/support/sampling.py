"""Sampling in float64, the slow and obvious way."""

import numpy as np

NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


def distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    weights = np.exp((logits - logits.max()) / temperature)
    weights[weights < min_p] = 0
    order = np.argsort(-weights)
    if top_k:
        weights[order[top_k:]] = 0
    weights /= weights.sum()
    before = np.cumsum(weights[order]) - weights[order]
    if top_p < 1:
        weights[order[before >= top_p]] = 0
    return weights / weights.sum()


def penalised(logits, prompt, output, params):
    logits = logits.copy()
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    repetition = params.repetition_penalty or 1
    for token in {*prompt, *output}:
        logits[token] = logits[token] / repetition if logits[token] > 0 else logits[token] * repetition
    for token in set(output):
        logits[token] -= params.presence_penalty + params.frequency_penalty * output.count(token)
    if len(output) < params.min_tokens:
        logits[list(params.stop_token_ids)] = -np.inf
    return logits
