"""One completion in progress: its tokens, text and log-probabilities, and when it stops."""

from collections.abc import Collection

from hpu_runtime.core.outputs import Logprob, RequestOutput
from hpu_runtime.core.step import Scores
from hpu_runtime.engine.request import Request
from hpu_runtime.engine.text_stream import TextStream
from hpu_runtime.loading.tokenizer import Tokenizer


class Completion:
    def __init__(
        self,
        request: Request,
        result: RequestOutput,
        index: int,
        tokenizer: Tokenizer | None,
        end_token_ids: Collection[int],
        streaming: bool,
    ) -> None:
        self.request = request
        self.result = result
        self.output = result.outputs[index]
        self._tokenizer = tokenizer
        self._end_token_ids = end_token_ids
        params = request.params
        self._stop_token_ids = frozenset(params.stop_token_ids or ())
        self._stream = tokenizer and TextStream(tokenizer, request.token_ids, params.skip_special_tokens)
        self._decodes_each_token = streaming or bool(params.stop_strings)
        # So many characters may yet turn out to begin a stop string.
        self._held_characters = max(map(len, params.stop_strings), default=1) - 1
        self._text = ""
        self._decoded_tokens = 0
        if params.logprobs is not None:
            self.output.logprobs, self.output.cumulative_logprob = [], 0.0

    def add_scores(self, scores: Scores, index: int) -> None:
        position, params, output = int(scores.positions[index]), self.request.params, self.output
        if position < self.request.prompt_length:
            assert self.result.prompt_logprobs is not None
            self.result.prompt_logprobs[position] = self._logprobs(scores, index, params.prompt_logprobs or 0)
        elif output.logprobs is not None:
            output.logprobs.append(self._logprobs(scores, index, params.logprobs or 0))
            output.cumulative_logprob = (output.cumulative_logprob or 0.0) + float(scores.logprobs[index, 0])

    def add_token(self, token: int) -> None:
        request, output = self.request, self.output
        request.token_ids.append(token)
        request.in_flight -= 1
        output.token_ids.append(token)
        if output.index == 0:
            self.result.num_cached_tokens = request.cached_tokens or 0
        shown_tokens = len(output.token_ids)
        if token in self._stop_token_ids:
            output.finish_reason, output.stop_reason = "stop", None if token in self._end_token_ids else token
            shown_tokens -= not request.params.include_stop_str_in_output
        elif len(request.token_ids) == request.max_length:
            output.finish_reason = "length"
        if self._stream and (self._decodes_each_token or output.finish_reason):
            searched = len(self._text)
            self._text += self._stream.feed(
                output.token_ids[self._decoded_tokens : shown_tokens], bool(output.finish_reason)
            )
            self._decoded_tokens = shown_tokens
            if len(output.token_ids) > request.params.min_tokens:
                self._cut_at_stop_string(searched)
            held = 0 if output.finish_reason else self._held_characters
            output.text = self._text[: max(len(self._text) - held, 0)]

    def _cut_at_stop_string(self, searched: int) -> None:
        params = self.request.params
        starts = {stop: self._text.find(stop, max(searched - len(stop) + 1, 0)) for stop in params.stop_strings}
        if found := [stop for stop, start in starts.items() if start >= 0]:
            stop = min(found, key=starts.__getitem__)
            self._text = self._text[: starts[stop] + len(stop) * params.include_stop_str_in_output]
            self.output.finish_reason, self.output.stop_reason = "stop", stop

    def _logprobs(self, scores: Scores, index: int, likeliest: int) -> dict[int, Logprob]:
        token_ids, logprobs = (table[index, : likeliest + 1].tolist() for table in (scores.token_ids, scores.logprobs))
        ranks = [int(scores.ranks[index]), *range(1, len(token_ids))]
        return {
            token: Logprob(logprob, rank, self._tokenizer.decode([token]) if self._tokenizer else None)
            for token, logprob, rank in zip(token_ids, logprobs, ranks, strict=True)
        }
