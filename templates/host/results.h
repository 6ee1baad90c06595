/* Stored results as tables, and the state of a lookup in them. tuner/codegen/tables.py fills the tables. */

/* A config, with the strategies that it won with, and the device that it was tuned on. */
typedef struct {
    int config, device;
    cltune_host host;
} cltune_entry;

/* A node asks whether a product of dimensions is at most some value. A leaf lists entries, the best first. */
typedef struct {
    const char *product; /* '0' is the first dimension. NULL in a leaf. */
    double at_most;
    int then_node, else_node, first, count, default_first;
} cltune_node;

/* A search at one size, or a rule over a range of sizes. */
typedef struct {
    int device, dtype;
    int low, high;               /* rows of the table of sizes */
    int nodes[CLTUNE_UNRELATED]; /* its tree, for each relation to the device */
    int is_rule, is_outdated, is_other_objective, serves_other_sizes, has_memory;
    int tier[2], tie_break[2];   /* parts of its sort key, for each kind of call */
    double bytes;                /* that a call of its search moved */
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
    int dtype, needs_float64, is_built_in, was_checked;
    int has_memory;      /* 0 if the header was exported for the kernel's time alone */
    int has_one_result;  /* which is then for any device */
    cltune_host direct;  /* of that one result, for direct arrays */
    int baselines;       /* a leaf */
    const cltune_parameter *parameters;
    const long long *configs, *sizes; /* Row 0 is the space's baseline, and its default size. */
    const cltune_stored_device *devices;
    const cltune_result *results;
    const cltune_node *nodes;
    const cltune_entry *entries;
    int (*includes)(cltune_values *), (*takes)(cltune_values *), (*fits)(cltune_values *);
    void (*measure_arrays)(cltune_values *, long long *bytes);
    long long (*halo)(cltune_values *); /* negative if the size cannot be cut into chunks */
    long long (*source)(cltune_values *, int config);
    int (*default_config)(cltune_values *, long long *config); /* NULL if the space has none */
} cltune_results;

#define CLTUNE_KEY_PARTS 8

typedef struct {
    double key[CLTUNE_KEY_PARTS];
    const cltune_result *result;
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
    int *relations; /* to each stored device */
    int has_size, call, builds;
    cl_int error;
    cltune_plan plan;
    int default_config; /* -1 if there is none that fits */
    cltune_host default_memory, own_memory;
    long long *our_default, *their_default, *bytes_before;
    cltune_ranked *ranked;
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

/* The config's source at that size, or -1 if it cannot run there. */
static inline int cltune_source_for(const cltune_lookup *lookup, const long long *size, int config)
{
    cltune_values values = cltune_values_of(lookup->state, size, cltune_config(lookup, config));
    const long long source = lookup->stored->fits(&values) ? lookup->stored->source(&values, config) : -1;
    return values.overflow ? -1 : (int)source;
}

static inline void cltune_add_setting(char *description, const char *name, const char *value)
{
    const size_t length = strlen(description);
    const cltune_text setting = cltune_format("%s%s=%s", length ? " " : "", name, value);
    if (length + sizeof setting <= CLTUNE_DESCRIPTION)
        memcpy(description + length, setting.text, strlen(setting.text) + 1);
}

static inline void cltune_describe_plan(const cltune_lookup *lookup, const cltune_plan *plan)
{
    static const char *const strategies[] = {CLTUNE_STRATEGY_NAMES};
    const cltune_parameter *parameters = lookup->stored->parameters;
    char *text = lookup->description + lookup->call * CLTUNE_DESCRIPTION;
    *text = '\0';
    for (int i = 0; i < lookup->stored->parameter_count; i++) {
        const cltune_text number = cltune_format("%.0f", (double)plan->parameters[i]);
        cltune_add_setting(text, parameters[i].name, parameters[i].labels ? parameters[i].labels[plan->parameters[i]] : number.text);
    }
    if (lookup->call == CLTUNE_ENQUEUE)
        return;
    const cltune_text chunks = cltune_format("%d", plan->chunks_asked);
    if (lookup->state->space->split_axis >= 0)
        cltune_add_setting(text, "chunks", chunks.text);
    cltune_add_setting(text, "memory_in", strategies[plan->memory_in]);
    cltune_add_setting(text, "memory_out", strategies[plan->memory_out]);
}

/* Adds a line about the lookup's plan to the log. */
static inline void cltune_log_failure(cltune_lookup *lookup, const cltune_plan *plan, const char *what)
{
    const char *config = lookup->description + lookup->call * CLTUNE_DESCRIPTION;
    cltune_describe_plan(lookup, plan);
    const size_t length = strlen(what) + strlen(config) + 2;
    char *line = cltune_extend_log(lookup->state, length);
    if (line)
        snprintf(line, length + 1, "%s%s\n", what, config);
}
