"""From a `Step` to passes to tokens; and start-up: plan, memory and warm-up."""
