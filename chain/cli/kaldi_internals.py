"""Options of Kaldi's training programs that tune only its own compiler, allocator or threads."""

# --optimization.min-deriv-time and --optimization.max-deriv-time change the gradient, so they are not here.
OPTIMIZATION = tuple(
    f"optimization.{name}"
    for name in (
        *(
            "allocate-from-other",
            "allow-*-merge",
            "*-in-place",
            "consolidate-model-update",
            "convert-addition",
        ),
        *("extend-matrices", "initialize-undefined", "memory-compression-level", "move-sizing-commands"),
        *("optimize", "*-row-ops", "remove-assignments"),
    )
)
COMPUTATION = (*OPTIMIZATION, "compiler.*", "computation.debug", "debug-computation")
OBJECTIVE = ("numerator-graph-threads",)
