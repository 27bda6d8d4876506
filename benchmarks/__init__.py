"""Speed beside a peer and the hardware floor, in one run. Run each module from the checkout with `python -m`."""
