/* Stored results as tables, and the state of a lookup in them. */

/* Strategies and a number of chunks. Each may be -1, for "not stated". */
typedef struct {
    int memory_in, memory_out, chunks;
} cltune_host;

typedef struct {
    const char *label, *model, *vendor, *driver, *architecture, *chip;
    int kind, vector_width;
    int group;          /* the same for one model under one driver */
    cltune_host latest; /* of its latest search of any space */
} cltune_stored_device;

/* A config's share of a result's top speed. The result -1 ends a list. */
typedef struct {
    int result;
    double share;
} cltune_speed;

/* `shares` is where its list of those starts, or -1 if it is not among its search's best few. */
typedef struct {
    int config;
    cltune_host host;
    int shares;
} cltune_entry;

/* A node of a rule asks whether a product of dimensions is at most some value. A leaf lists entries. */
typedef struct {
    const char *product; /* '0' is the first dimension. NULL in a leaf. */
    double at_most;
    int then_node, else_node, first, count, default_first;
} cltune_node;

/* A search at one size, or a rule over a range of sizes. */
typedef struct {
    int device, objective, dtype, layer, is_outdated, is_other_objective, is_rule;
    int low, high;        /* rows of the table of sizes */
    int node;             /* a leaf for a search */
    double width, bytes;  /* of a rule's range, and of a search's arrays */
    cltune_host winner;
} cltune_result;

typedef struct {
    const char *name;
    const char *const *labels; /* NULL if its values are whole numbers */
    int is_switch;
} cltune_parameter;

typedef struct {
    int parameter_count, config_count, device_count, result_count;
    unsigned class_dimensions; /* a bit for each optional dimension that the default config asks for */
    int dtype, needs_float64, any_size, is_built_in, was_checked, objective, baselines; /* the last is a leaf */
    const cltune_parameter *parameters;
    const long long *configs, *sizes; /* Row 0 is the space's baseline, and its default size. */
    const cltune_stored_device *devices;
    const cltune_result *results;
    const cltune_node *nodes;
    const cltune_entry *entries;
    const cltune_speed *shares;
    int (*includes)(cltune_values *), (*takes)(cltune_values *), (*fits)(cltune_values *);
    void (*measure_arrays)(cltune_values *, long long *bytes);
    long long (*halo)(cltune_values *); /* negative if the size cannot be cut into chunks */
    long long (*source)(cltune_values *, int config);
    int (*default_config)(cltune_values *, long long *config); /* NULL if the space has none */
} cltune_results;

typedef struct {
    double key[6];
    int index, entry;
} cltune_ranked;

#define CLTUNE_MOST_COMPARED 256

/* What the comparisons of a config's source with the plain config have shown. */
typedef struct {
    int config, source, is_wrong;
    /* For each dimension. Its alignment is the largest power of two that divided every length. */
    long long longest[CLTUNE_MOST_DIMENSIONS], shortest[CLTUNE_MOST_DIMENSIONS], alignment[CLTUNE_MOST_DIMENSIONS];
} cltune_compared;

/* One lookup. The arrays that follow it in memory are its own. */
typedef struct {
    cltune_state *state;
    const cltune_results *stored;
    cltune_device device;
    int has_size, call, builds;
    cl_int error;
    cltune_plan plan;
    int default_config; /* -1 if there is none that fits */
    cltune_host default_memory, own_memory;
    long long *ours, *theirs, *bytes;
    cltune_ranked *ranked, *nearest, *nominees;
    /* The latest comparisons. An older one is made again. */
    cltune_compared compared[CLTUNE_MOST_COMPARED];
    int compared_count;
    char *refused, *description;
} cltune_lookup;

static inline const long long *cltune_config(const cltune_lookup *lookup, int config)
{
    return lookup->stored->configs + config * lookup->stored->parameter_count;
}

static inline const long long *cltune_stored_size(const cltune_lookup *lookup, int row)
{
    return lookup->stored->sizes + row * lookup->state->space->dimension_count;
}

static inline int cltune_is_same_size(const cltune_lookup *lookup, const cltune_result *result)
{
    const size_t bytes = (size_t)lookup->state->space->dimension_count * sizeof(long long);
    return !result->is_rule && result->dtype == lookup->stored->dtype
           && !memcmp(lookup->state->size, cltune_stored_size(lookup, result->low), bytes);
}

static inline int cltune_is_resident(int objective)
{
    return objective == CLTUNE_OBJECTIVE_kernel || objective == CLTUNE_OBJECTIVE_kernel_figure;
}

/* The objective that was asked for, or else the one that a config was tuned for, or else the call's. */
static inline int cltune_objective(const cltune_lookup *lookup, int tuned_for)
{
    const int preferred = lookup->call == CLTUNE_RUN ? CLTUNE_OBJECTIVE_call : CLTUNE_OBJECTIVE_kernel;
    return lookup->stored->objective >= 0 ? lookup->stored->objective : tuned_for >= 0 ? tuned_for : preferred;
}

/* The bytes of the arrays that have any of the flags `wanted`, and none of `unwanted`. */
static inline long long cltune_bytes(const cltune_state *state, int wanted, int unwanted)
{
    long long sum = 0;
    for (int i = 0; i < state->space->buffer_count; i++)
        if ((state->space->buffers[i] & wanted) && !(state->space->buffers[i] & unwanted))
            sum += state->bytes[i];
    return sum;
}

static inline cltune_host cltune_overridden(cltune_host host, cltune_host other)
{
    host.memory_in = other.memory_in < 0 ? host.memory_in : other.memory_in;
    host.memory_out = other.memory_out < 0 ? host.memory_out : other.memory_out;
    host.chunks = other.chunks < 0 ? host.chunks : other.chunks;
    return host;
}

/* A stable sort, as Python's is. */
static inline void cltune_sort(cltune_ranked *items, int count)
{
    for (int i = 1; i < count; i++) {
        const cltune_ranked item = items[i];
        int place = i;
        for (; place > 0; place--) {
            int at = 0;
            while (at < 5 && item.key[at] == items[place - 1].key[at])
                at++;
            if (!(item.key[at] < items[place - 1].key[at]))
                break;
            items[place] = items[place - 1];
        }
        items[place] = item;
    }
}
