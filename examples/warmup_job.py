"""Fill a cache folder ahead of serving, then start from it: python examples/warmup_job.py MODEL FOLDER"""

import sys

from hpu_runtime import LLM, warmup

if len(sys.argv) != 3:
    sys.exit(__doc__)
model, folder = sys.argv[1:]
report = warmup(model, cache_dir=folder, max_model_len=512, max_num_seqs=8, max_graphs=8)
for graph in report.graphs:
    if graph.bucket:
        print(f"{graph.name}: built in {graph.build_seconds:.2f} s, runs in {graph.run_seconds * 1e3:.1f} ms")

# The folder's manifest brings the same limits and plan, so a Gaudi finds every recipe compiled.
llm = LLM(model, cache_dir=folder)
llm.generate([1, 2, 3])
print(f"{len(llm.plan)} buckets; {llm.stats().graphs_built_after_warmup} graphs built while serving")
