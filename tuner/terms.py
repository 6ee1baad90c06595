"""What cltune's own terms mean. The terminal and the report explain those that they use."""

from tuner.trial import STRATEGY_MEANINGS

# A meaning uses only terms that stand above it.
MEANINGS = {
    "call": "moving the inputs to the device, running the kernel, and getting the outputs back",
    "config": "one value for each tunable parameter",
    "trial": "one config, checked and timed",
    "winner": "the best config that a search found",
    "baseline": "the untuned kernel",
    "feasible": "allowed by the constraints and the device's limits",
    "run-off": "the end of a search, in which its best configs are checked and timed in turns",
    "space": "a kernel with its tunable parameters",
    "objective": "what a search times, such as a whole call or only the kernel",
    "template": "the ID of one version of the kernel's source",
    "probe": "small benchmarks of a device's memory and arithmetic, run by cltune probe",
    "roofline": "the speed that the device's memory and arithmetic allow, as its probe found them",
    "starter results": "results from other machines, which ship with cltune",
    "strategy": "a way to move an array between the host and the device",
    "memory_in": "the strategy for the inputs",
    "memory_out": "the strategy for the outputs",
    "chunks": "the pieces that a call is cut into, so that transfers and kernels overlap",
    **STRATEGY_MEANINGS,
    "zero-copy": "the host and the kernel share the strategy's memory. Your own array is still "
    "copied there, unless the strategy is use_host or svm_system",
    "tuned.empty()": "makes an array that the device can reach without an extra copy, where "
    "tuned = tuner.load(...)",
    "aligned": "for an array from tuned.empty()",
    "slow": "a trial that was right, but too slow to be worth timing closely",
}
# A search's summary explains its other terms in place.
_IN_A_SUMMARY = ("trial", "baseline", "run-off", "feasible", "tuned.empty()")


def glossary(text: str) -> str:
    used = (term for term in _IN_A_SUMMARY if term in text.lower())
    return " ".join(f"{term}: {MEANINGS[term]}." for term in used)
