## The numbers that the C code has in common with cltune's own calls and lookups.
<%!
    from tuner import host
    from tuner.codegen import c_text as c
    from tuner.codegen import comparison, included, variables
    from tuner.hardware import identity, kinds
    from tuner.hardware.device import KINDS
    from tuner.runtime import relevance
    from tuner.space import geometry, problem, size
    from tuner.trial import STRATEGY_NAMES
%>\
#define CLTUNE_TRY(call) do { const cl_int cltune_failure = (call); if (cltune_failure != CL_SUCCESS) return cltune_failure; } while (0)

enum { ${", ".join(f"CLTUNE_{name}" for name in STRATEGY_NAMES)}, CLTUNE_STRATEGIES };
enum { ${", ".join(f"CLTUNE_{kind}" for kind in KINDS)} };
enum { ${", ".join(f"CLTUNE_{vendor}" for vendor in identity.VENDORS)}, CLTUNE_OTHER_VENDOR };
#define CLTUNE_VENDORS ${", ".join(c.literal((name, c.word_list(own))) for name, own in identity.VENDOR_WORDS.items())}
#define CLTUNE_EMULATORS ${c.string(c.word_list(kinds.EMULATOR_WORDS))}
#define CLTUNE_INTEGRATED_CHIPS ${c.string(c.word_list(kinds.INTEGRATED_CHIP_WORDS))}
#define CLTUNE_STRATEGY_NAMES ${", ".join(f'"{name}"' for name in STRATEGY_NAMES)}

#define CLTUNE_PAGE 4096
#define CLTUNE_PADDING ${host.PADDING}
#define CLTUNE_MOST_THREADS ${host.MOST_THREADS}
#define CLTUNE_LEAST_PART_BYTES ${host.LEAST_PART_BYTES}
#define CLTUNE_MOST_PART_BYTES ${host.MOST_PART_BYTES}
#define CLTUNE_LEAST_LANES ${host.LEAST_QUEUES}
#define CLTUNE_MOST_LANES ${host.MOST_QUEUES}
#define CLTUNE_CHUNK_COUNTS ${", ".join(map(str, geometry.CHUNK_COUNTS))}
#define CLTUNE_LEAST_CHUNK_BYTES ${geometry.LEAST_CHUNK_BYTES}
#define CLTUNE_ROUND_ROWS ${geometry.ROUND_ROWS}
#define CLTUNE_WORTH_PINNING_BYTES ${problem.WORTH_PINNING_BYTES}
#define CLTUNE_USEFUL_CHUNK_BYTES ${problem.USEFUL_CHUNK_BYTES}
#define CLTUNE_MOST_STAGED_CHUNKS ${problem.MOST_STAGED_CHUNKS}
#define CLTUNE_MOST_DIRECT_CHUNKS ${problem.MOST_DIRECT_CHUNKS}
#define CLTUNE_MOST_DIMENSIONS ${included.MOST_DIMENSIONS}
#define CLTUNE_LARGEST_DIMENSION ${size.MAX_DIMENSION}
#define CLTUNE_MOST_COUNT ${variables.MOST_COUNT}
#define CLTUNE_MOST_BYTES ${variables.MOST_BYTES}ULL
#define CLTUNE_SHORT ${comparison.SHORT}
#define CLTUNE_REMAINDER ${comparison.REMAINDER}
#define CLTUNE_LONGEST_COMPARED ${comparison.LONGEST}
#define CLTUNE_UNSTATED (${variables.UNSTATED}LL)
#define CLTUNE_RELATION_NAMES ${", ".join(map(c.string, relevance.RELATIONS))}
#define CLTUNE_ALIKE ${relevance.ALIKE}
#define CLTUNE_DESCRIPTION 4096
