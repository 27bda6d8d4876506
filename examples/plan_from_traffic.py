"""Record traffic, fit a plan to it, and run with the plan: python examples/plan_from_traffic.py MODEL FOLDER"""

import sys
from pathlib import Path

from hpu_runtime import LLM, SamplingParams
from hpu_runtime.planning import Deployment, fit_plan, read_trace, simulate, write_plan

if len(sys.argv) != 3:
    sys.exit(__doc__)
model, folder = sys.argv[1:]
Path(folder).mkdir(parents=True, exist_ok=True)
traffic, plan_file = Path(folder, "traffic.jsonl"), Path(folder, "plan.json")
limits = {"max_model_len": 512, "max_num_seqs": 8, "max_num_batched_tokens": 256}
prompts = [[first] * (40 + 3 * first) for first in range(16)]
LLM(model, record_traffic=traffic, max_graphs=6, **limits).generate(prompts, SamplingParams(max_tokens=8))

deployment, trace = Deployment(model, hardware="gaudi2", **limits), read_trace(traffic)
plans = {"default": fit_plan(deployment, max_graphs=6), "fitted": fit_plan(deployment, trace, max_graphs=6)}
for name, plan in plans.items():
    print(f"{name}: {simulate(deployment, plan, trace).output_tokens_per_second:.0f} tokens/s, modelled")
write_plan(plans["fitted"], deployment, plan_file)

llm = LLM(model, plan=plan_file)
llm.generate(prompts, SamplingParams(max_tokens=8))
print(llm.stats().passes)
