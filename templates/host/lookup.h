/* Picks a config for a device and a size from stored results, as `tuner.best` does. */

/* What `prepare` tells. The texts stay valid until the state's next call. */
typedef struct {
    const char *config;   /* such as "vec=4 group=256 memory_in=pinned" */
    const char *match;    /* the step of the lookup that answered, such as "same_vendor" */
    const char *tuned_on; /* the device and driver of that result, or "" */
    const char *source;   /* the OpenCL C that was built */
} cltune_choice;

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

/* `shares` is the row of its share of each result's top speed, or -1 if it is not among the best few. */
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
    int column;           /* its place in a row of shares */
    double width, bytes;  /* of a rule's range, and of a search's arrays */
    cltune_host winner;
} cltune_result;

typedef struct {
    const char *name;
    const char *const *labels; /* NULL if its values are whole numbers */
    int is_switch;
} cltune_parameter;

typedef struct {
    int parameter_count, config_count, device_count, result_count, required_dimensions;
    int dtype, needs_float64, any_size, objective, baselines; /* the last is a leaf */
    const cltune_parameter *parameters;
    const long long *configs, *sizes; /* Row 0 is the space's baseline, and its default size. */
    const cltune_stored_device *devices;
    const cltune_result *results;
    const cltune_node *nodes;
    const cltune_entry *entries;
    const double *shares;
    int (*includes)(cltune_values *), (*takes)(cltune_values *), (*fits)(cltune_values *);
    void (*measure_arrays)(cltune_values *, long long *bytes);
    long long (*halo)(cltune_values *), (*source)(cltune_values *, int config);
    int (*default_config)(cltune_values *, long long *config); /* NULL if the space has none */
} cltune_results;

typedef struct {
    double key[6];
    int index, entry;
} cltune_ranked;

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

/* Fitting one config */

/* The config's source at that size, or -1 if it cannot run there. */
static inline int cltune_source_for(const cltune_lookup *lookup, const long long *size, int config)
{
    cltune_values values = cltune_values_of(lookup->state, size, cltune_config(lookup, config));
    const long long source = lookup->stored->fits(&values) ? lookup->stored->source(&values, config) : -1;
    return values.overflow ? -1 : (int)source;
}

static inline int cltune_strategy_for(const cltune_lookup *lookup, int wanted, long long bytes)
{
    const int is_offered = wanted >= 0 && lookup->state->space->strategies[wanted].create && bytes <= lookup->device.capacity[wanted];
    return is_offered && bytes ? wanted : CLTUNE_copy;
}

/* A small problem gets fewer chunks than were asked for. A config that cannot run on a chunk gets one. */
static inline int cltune_plan_chunks(const cltune_lookup *lookup, cltune_plan *plan, int wanted)
{
    static const int counts[] = {CLTUNE_CHUNK_COUNTS};
    const cltune_state *state = lookup->state;
    const int axis = state->space->split_axis;
    long long size[CLTUNE_MOST_DIMENSIONS], count = 1;
    for (int i = lookup->stored->required_dimensions; i < state->space->dimension_count; i++)
        wanted = state->size[i] == cltune_stored_size(lookup, 0)[i] ? wanted : 1;
    if (axis < 0 || wanted < 2)
        return 1;
    memcpy(size, state->size, sizeof size);
    cltune_values values = cltune_values_of(state, size, plan->parameters);
    const long long total = size[axis];
    plan->halo = lookup->stored->halo(&values);
    const long long most = cltune_min(cltune_bytes(state, CLTUNE_CUT, 0) / CLTUNE_LEAST_CHUNK_BYTES, total / cltune_max(1, 2 * plan->halo));
    for (size_t i = 0; i < sizeof counts / sizeof *counts && counts[i] <= most && count != wanted; i++)
        count = counts[i];
    plan->step = cltune_ceil_div(total, count);
    if (plan->step >= 4 * CLTUNE_ROUND_ROWS)
        plan->step += cltune_mod(-plan->step, CLTUNE_ROUND_ROWS);
    plan->chunks = (int)cltune_ceil_div(total, plan->step);
    for (int number = 0; number < plan->chunks; number++) {
        size[axis] = cltune_chunk_of(plan, total, number).rows;
        if (plan->halo < 0 || !lookup->stored->takes(&values) || cltune_source_for(lookup, size, plan->config) != plan->source)
            plan->chunks = 1;
    }
    return (int)count;
}

static inline void cltune_describe_plan(const cltune_lookup *lookup, const cltune_plan *plan)
{
    static const char *const strategies[] = {CLTUNE_STRATEGY_NAMES};
    const cltune_results *stored = lookup->stored;
    char *end = lookup->description + lookup->call * CLTUNE_DESCRIPTION;
    const char *start = end, *limit = end + CLTUNE_DESCRIPTION - sizeof(cltune_text);
    *end = '\0';
    for (int i = 0; i < stored->parameter_count + 3 && end < limit; i++) {
        const int host = i - stored->parameter_count;
        const char *space = end > start ? " " : "";
        cltune_text part;
        if (host < 0 && stored->parameters[i].labels)
            part = cltune_format("%s%s=%s", space, stored->parameters[i].name, stored->parameters[i].labels[plan->parameters[i]]);
        else if (host < 0)
            part = cltune_format("%s%s=%.0f", space, stored->parameters[i].name, (double)plan->parameters[i]);
        else if (lookup->call == CLTUNE_ENQUEUE || (host == 0 && lookup->state->space->split_axis < 0))
            continue;
        else if (host == 0)
            part = cltune_format("%schunks=%d", space, plan->chunks_asked);
        else
            part = cltune_format("%smemory_%s=%s", space, host == 1 ? "in" : "out", strategies[host == 1 ? plan->memory_in : plan->memory_out]);
        memcpy(end, part.text, strlen(part.text) + 1);
        end += strlen(part.text);
    }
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

/* Takes the config if it fits the device and the size, and builds. */
static inline int cltune_try(cltune_lookup *lookup, int config, cltune_host host, int objective, const char *match, const char *tuned_on)
{
    cltune_state *state = lookup->state;
    const int source = config < 0 || lookup->refused[config] ? -1 : cltune_source_for(lookup, state->size, config);
    if (source < 0)
        return 0;
    cltune_plan plan = {config, source, CLTUNE_copy, CLTUNE_copy, 1, 1, 0, 0, cltune_config(lookup, config), match, tuned_on};
    if (lookup->call == CLTUNE_RUN && cltune_objective(lookup, objective) != CLTUNE_OBJECTIVE_kernel) {
        plan.memory_in = cltune_strategy_for(lookup, host.memory_in, cltune_bytes(state, CLTUNE_IN, 0));
        plan.memory_out = cltune_strategy_for(lookup, host.memory_out, cltune_bytes(state, CLTUNE_OUT, CLTUNE_IN));
        plan.chunks_asked = cltune_plan_chunks(lookup, &plan, host.chunks);
    }
    const int is_new = !state->programs[source].program;
    const cl_int error = lookup->builds ? cltune_build(state, source) : CL_SUCCESS;
    if (error != CL_SUCCESS) {
        lookup->error = error;
        if (is_new)
            cltune_log_failure(lookup, &plan, "\nThat was the failed build of ");
        return 0;
    }
    lookup->plan = plan;
    return 1;
}

/* Which results say something about this device and size */

/* The size of the result that is nearest to ours. Returns the product of the factors between the two. */
static inline double cltune_nearest_size(const cltune_lookup *lookup, const cltune_result *result, long long *nearest, int *is_alike)
{
    const long long *size = lookup->state->size, *low = cltune_stored_size(lookup, result->low), *high = cltune_stored_size(lookup, result->high);
    double all_larger = 1, all_smaller = 1;
    *is_alike = 1;
    for (int i = 0; i < lookup->state->space->dimension_count; i++) {
        nearest[i] = cltune_min(cltune_max(size[i], low[i]), high[i]);
        double larger = (double)cltune_max(size[i], nearest[i]), smaller = (double)cltune_min(size[i], nearest[i]);
        /* A value under 1 is a choice, such as a layout. It is far from any other. */
        if (smaller < 1) {
            larger = size[i] == nearest[i] ? 1 : CLTUNE_LARGEST_DIMENSION;
            smaller = 1;
        }
        *is_alike &= larger <= CLTUNE_ALIKE * smaller;
        all_larger *= larger;
        all_smaller *= smaller;
    }
    return all_larger / all_smaller;
}

/* The space's default config, with CLTUNE_UNSTATED for the parameters that it leaves out. */
static inline int cltune_default_at(const cltune_lookup *lookup, const long long *size, int dtype, long long *config)
{
    cltune_values values = cltune_values_of(lookup->state, size, NULL);
    values.dtype = dtype;
    for (int i = 0; i < lookup->stored->parameter_count; i++)
        config[i] = CLTUNE_UNSTATED;
    return lookup->stored->default_config && lookup->stored->default_config(&values, config);
}

/* A winner for squares is no guide to a vector. The space's default tells the two apart. */
static inline int cltune_is_of_one_class(const cltune_lookup *lookup, const cltune_result *result)
{
    const cltune_results *stored = lookup->stored;
    const long long *size = lookup->state->size, *plain = cltune_stored_size(lookup, 0);
    long long other[CLTUNE_MOST_DIMENSIONS];
    int is_alike;
    cltune_nearest_size(lookup, result, other, &is_alike);
    if (!stored->default_config || (is_alike && result->dtype == stored->dtype))
        return 1;
    for (int i = stored->required_dimensions; i < lookup->state->space->dimension_count; i++)
        if (!is_alike && (size[i] == plain[i]) != (other[i] == plain[i]))
            return 0;
    if (!cltune_default_at(lookup, is_alike ? size : other, result->dtype, lookup->theirs))
        return 0;
    for (int i = 0; i < stored->parameter_count; i++)
        if (!stored->parameters[i].is_switch && lookup->ours[i] != lookup->theirs[i])
            return 0;
    return 1;
}

/* Virtual CPUs of different generations share one name, and need different kernels. */
static inline int cltune_has_like_vectors(const cltune_lookup *lookup, const cltune_result *result)
{
    const int width = lookup->stored->devices[result->device].vector_width;
    return lookup->device.kind != CLTUNE_cpu || result->layer == 0 || width == 0 || width == lookup->device.vector_width;
}

static inline int cltune_is_relevant(const cltune_lookup *lookup, const cltune_result *result)
{
    const cltune_stored_device *other = &lookup->stored->devices[result->device];
    const int has_default = lookup->stored->default_config != NULL;
    /* An APU's GPU is like a discrete one, except for its memory. */
    if (!cltune_is(other->model, lookup->device.model.text) && other->kind != lookup->device.kind
        && !(lookup->device.kind == CLTUNE_apu && other->kind == CLTUNE_dgpu))
        return 0;
    if (cltune_is_same_size(lookup, result))
        return 1;
    if (result->layer && has_default && (result->is_outdated || !cltune_has_like_vectors(lookup, result)))
        return 0;
    if (result->is_rule && has_default && result->dtype != lookup->stored->dtype)
        return 0;
    return lookup->stored->any_size && cltune_is_of_one_class(lookup, result);
}

enum { CLTUNE_SAME_DEVICE, CLTUNE_OTHER_DRIVER, CLTUNE_SAME_CHIP, CLTUNE_SAME_VENDOR, CLTUNE_SAME_KIND, CLTUNE_OTHER_KIND };

static inline int cltune_relation(const cltune_lookup *lookup, const cltune_result *result)
{
    const cltune_stored_device *other = &lookup->stored->devices[result->device];
    const cltune_device *device = &lookup->device;
    const int is_same_model = cltune_is(other->model, device->model.text);
    if (is_same_model && !cltune_is(other->driver, device->driver.text))
        return CLTUNE_OTHER_DRIVER;
    if (is_same_model && (result->layer == 0 || cltune_is(other->architecture, device->architecture.text)))
        return CLTUNE_SAME_DEVICE;
    if (!is_same_model && other->kind != device->kind)
        return CLTUNE_OTHER_KIND;
    if (cltune_is(other->chip, device->chip.text))
        return CLTUNE_SAME_CHIP;
    return cltune_is(other->vendor, device->vendor.text) ? CLTUNE_SAME_VENDOR : CLTUNE_SAME_KIND;
}

static inline const char *cltune_match_name(const cltune_lookup *lookup, const cltune_result *result)
{
    static const char *const names[] = {"nearest_size", "other_driver", "same_architecture", "same_vendor", "same_kind", "other_kind"};
    const int relation = cltune_relation(lookup, result);
    if (result->is_other_objective)
        return "other_objective";
    if (relation == CLTUNE_SAME_DEVICE && (result->is_rule || cltune_is_same_size(lookup, result)))
        return result->is_rule ? "rule" : "exact";
    return names[relation];
}

/* Sorts the relevant results: by their group, searches before rules, and then by nearness. */
static inline int cltune_rank_results(cltune_lookup *lookup)
{
    const int preferred = lookup->call == CLTUNE_RUN ? CLTUNE_OBJECTIVE_call : CLTUNE_OBJECTIVE_kernel;
    int count = 0;
    for (int i = 0; i < lookup->stored->result_count; i++) {
        const cltune_result *result = &lookup->stored->results[i];
        if (!cltune_is_relevant(lookup, result))
            continue;
        long long nearest[CLTUNE_MOST_DIMENSIONS];
        int is_alike;
        const double distance = cltune_nearest_size(lookup, result, nearest, &is_alike), layer = result->layer;
        const double group = ((result->is_other_objective * 2 + !cltune_has_like_vectors(lookup, result)) * 8 + cltune_relation(lookup, result)) * 2
                             + result->is_outdated;
        const double other_dtype = result->dtype != lookup->stored->dtype, other_size = !cltune_is_same_size(lookup, result);
        const double objective = result->objective == preferred ? -1 : result->objective;
        const cltune_ranked search = {{group * 2, other_size, other_dtype, layer, objective, distance}, i, 0};
        const cltune_ranked rule = {{group * 2 + 1, layer, other_dtype, distance, objective, result->width}, i, 0};
        lookup->ranked[count++] = result->is_rule ? rule : search;
    }
    cltune_sort(lookup->ranked, count);
    return count;
}

/* The strategies that suit this kind of device, and those that have won on this very device. */
static inline void cltune_find_memory(cltune_lookup *lookup)
{
    const cltune_results *stored = lookup->stored;
    const cltune_device *device = &lookup->device;
    const double bytes = (double)cltune_bytes(lookup->state, CLTUNE_INOUT, 0);
    /* The GPUs of Arm and NVIDIA avoid a copy only in memory that their drivers allocate. */
    const int allocates = device->kind == CLTUNE_apu && (device->known_vendor == CLTUNE_Arm || device->known_vendor == CLTUNE_NVIDIA);
    const int strategy = device->kind == CLTUNE_dgpu ? (bytes >= CLTUNE_WORTH_PINNING_BYTES ? CLTUNE_pinned : CLTUNE_copy)
                                                     : allocates ? CLTUNE_alloc_host : CLTUNE_use_host;
    const cltune_host plain = {strategy, strategy, -1};
    double least = 0;
    lookup->default_memory = lookup->own_memory = plain;
    for (int i = 0; i < stored->device_count && device->kind != CLTUNE_dgpu; i++)
        if (cltune_is(stored->devices[i].model, device->model.text) && cltune_is(stored->devices[i].driver, device->driver.text))
            lookup->own_memory = cltune_overridden(plain, stored->devices[i].latest);
    for (int i = 0; i < stored->result_count && device->kind == CLTUNE_dgpu; i++) {
        const cltune_result *result = &stored->results[i];
        const double apart = result->bytes > bytes ? result->bytes / bytes : result->bytes ? bytes / result->bytes : 0;
        if (apart && apart <= CLTUNE_ALIKE * CLTUNE_ALIKE && (!least || apart < least)
            && cltune_is(stored->devices[result->device].model, device->model.text)) {
            least = apart;
            lookup->own_memory = cltune_overridden(plain, result->winner);
        }
    }
}

static inline void cltune_find_default(cltune_lookup *lookup)
{
    const cltune_results *stored = lookup->stored;
    const size_t bytes = (size_t)stored->parameter_count * sizeof(long long);
    lookup->default_config = -1;
    if (!cltune_default_at(lookup, lookup->state->size, stored->dtype, lookup->ours))
        return;
    for (int i = 0; i < stored->parameter_count; i++)
        lookup->theirs[i] = lookup->ours[i] == CLTUNE_UNSTATED ? stored->configs[i] : lookup->ours[i];
    for (int i = 0; i < stored->config_count && lookup->default_config < 0; i++)
        if (!memcmp(lookup->theirs, cltune_config(lookup, i), bytes))
            lookup->default_config = i;
}

/* Going through the results */

static inline int cltune_try_rule(cltune_lookup *lookup, const cltune_result *rule)
{
    const cltune_results *stored = lookup->stored;
    const cltune_stored_device *tuned = &stored->devices[rule->device];
    const cltune_node *node = &stored->nodes[rule->node];
    while (node->product) {
        double product = 1;
        for (const char *at = node->product; *at; at++)
            product *= (double)lookup->state->size[*at - '0'];
        node = &stored->nodes[product <= node->at_most ? node->then_node : node->else_node];
    }
    const int has_memory = rule->objective != CLTUNE_OBJECTIVE_kernel && tuned->kind == lookup->device.kind;
    for (int i = -node->default_first; i < node->count; i++) {
        const cltune_host host = i < 0 ? lookup->default_memory : stored->entries[node->first + i].host;
        if (cltune_try(lookup, i < 0 ? lookup->default_config : stored->entries[node->first + i].config,
                       has_memory ? host : cltune_overridden(host, lookup->own_memory), -1, cltune_match_name(lookup, rule), tuned->label))
            return 1;
    }
    return 0;
}

static inline int cltune_try_entry(cltune_lookup *lookup, const cltune_result *search, const cltune_entry *entry)
{
    const cltune_stored_device *tuned = &lookup->stored->devices[search->device];
    const int moves = lookup->device.kind == CLTUNE_apu && tuned->kind == CLTUNE_dgpu;
    const cltune_host host = moves ? lookup->own_memory : entry->host;
    return cltune_try(lookup, entry->config, host, moves ? -1 : search->objective, cltune_match_name(lookup, search), tuned->label);
}

/* Tries the searches whose layer is under `layer`, or that have our size. Of several devices, configs that suit all go first. */
static inline int cltune_try_searches(cltune_lookup *lookup, const cltune_ranked *ranked, int count, int layer)
{
    const cltune_results *stored = lookup->stored;
    int taken = 0, devices = 0, nominees = 0;
    cltune_ranked *searches = lookup->nearest;
    for (int i = 0; i < count; i++)
        if (stored->results[ranked[i].index].layer < layer || cltune_is_same_size(lookup, &stored->results[ranked[i].index]))
            searches[taken++] = ranked[i];
    /* `entry` marks each device's nearest search. Times can be compared only under one objective. */
    for (int i = 0; i < taken; i++) {
        const cltune_result *search = &stored->results[searches[i].index];
        searches[i].entry = search->objective == stored->results[searches[0].index].objective;
        for (int j = 0; j < i; j++)
            searches[i].entry &= stored->devices[stored->results[searches[j].index].device].group != stored->devices[search->device].group;
        devices += searches[i].entry;
    }
    for (int i = 0; i < taken && devices > 1; i++) {
        const cltune_node *leaf = &stored->nodes[stored->results[searches[i].index].node];
        for (int entry = leaf->first; searches[i].entry && entry < leaf->first + leaf->count && stored->entries[entry].shares >= 0; entry++) {
            cltune_ranked nominee = {{-1, 0, 0, 0, 0, 0}, searches[i].index, entry};
            for (int j = 0; j < taken; j++)
                if (searches[j].entry)
                    nominee.key[0] *= stored->shares[stored->entries[entry].shares + stored->results[searches[j].index].column];
            lookup->nominees[nominees++] = nominee;
        }
    }
    cltune_sort(lookup->nominees, nominees);
    for (int i = 0; i < nominees; i++)
        if (cltune_try_entry(lookup, &stored->results[lookup->nominees[i].index], &stored->entries[lookup->nominees[i].entry]))
            return 1;
    for (int i = 0; i < taken; i++) {
        const cltune_result *search = &stored->results[searches[i].index];
        for (int j = 0; j < stored->nodes[search->node].count; j++)
            if (cltune_try_entry(lookup, search, &stored->entries[stored->nodes[search->node].first + j]))
                return 1;
    }
    return 0;
}

/* Leaves the first config that fits in the lookup's plan. With `builds`, it must also build. */
static inline cl_int cltune_find(cltune_lookup *lookup, int call, int builds)
{
    const cltune_results *stored = lookup->stored;
    const cltune_host plain = {CLTUNE_copy, CLTUNE_copy, 1};
    lookup->call = call;
    lookup->builds = builds;
    lookup->error = CL_INVALID_VALUE;
    cltune_find_memory(lookup);
    cltune_find_default(lookup);
    const int count = cltune_rank_results(lookup);
    for (int start = 0, end = 0; start < count; start = end) {
        const cltune_ranked *ranked = lookup->ranked;
        int rules = start;
        for (; end < count && (int)ranked[end].key[0] / 2 == (int)ranked[start].key[0] / 2; end++)
            rules += !stored->results[ranked[end].index].is_rule;
        /* A rule was fitted for this size, so only an exact result or the user's own beats it. */
        if (rules < end && cltune_try_searches(lookup, ranked + start, rules - start, stored->results[ranked[rules].index].layer))
            return CL_SUCCESS;
        for (int i = rules; i < end; i++)
            if (cltune_try_rule(lookup, &stored->results[ranked[i].index]))
                return CL_SUCCESS;
        if (cltune_try_searches(lookup, ranked + start, rules - start, INT_MAX))
            return CL_SUCCESS;
    }
    if (cltune_try(lookup, lookup->default_config, lookup->own_memory, -1, "default", ""))
        return CL_SUCCESS;
    for (int i = 0; i < stored->nodes[stored->baselines].count; i++)
        if (cltune_try(lookup, stored->entries[stored->nodes[stored->baselines].first + i].config, plain, -1, "default", ""))
            return CL_SUCCESS;
    return lookup->error;
}

/* What the header's own functions call */

static inline cl_int cltune_choose(cltune_state *state, int call, int was_refused)
{
    cltune_lookup *lookup = (cltune_lookup *)state->chooser;
    if (was_refused) {
        lookup->call = call;
        lookup->refused[state->plans[call].config] = 1;
        cltune_log_failure(lookup, &state->plans[call], "The driver refused to launch ");
    }
    const cl_int error = cltune_find(lookup, call, 1);
    if (error != CL_SUCCESS) {
        /* The driver may have been short of memory, so the next call tries them again. */
        memset(lookup->refused, 0, (size_t)lookup->stored->config_count);
        return was_refused && error == CL_INVALID_VALUE ? CL_OUT_OF_RESOURCES : error;
    }
    state->plans[call] = lookup->plan;
    return CL_SUCCESS;
}

static inline cl_int cltune_check_size(cltune_lookup *lookup)
{
    cltune_state *state = lookup->state;
    cltune_values values = cltune_values_of(state, state->size, lookup->stored->configs);
    for (int i = 0; i < state->space->dimension_count; i++)
        if (state->size[i] < cltune_min(cltune_stored_size(lookup, 0)[i], 1) || state->size[i] > CLTUNE_LARGEST_DIMENSION)
            return CL_INVALID_VALUE;
    const int is_valid = lookup->stored->includes(&values) && lookup->stored->takes(&values);
    if (is_valid)
        lookup->stored->measure_arrays(&values, state->bytes);
    if (values.overflow || !is_valid)
        return values.overflow ? CL_INVALID_BUFFER_SIZE : CL_INVALID_VALUE;
    for (int i = 0; i < state->space->buffer_count; i++)
        if (state->bytes[i] > lookup->device.max_buffer)
            return CL_INVALID_BUFFER_SIZE;
    return cltune_find(lookup, CLTUNE_RUN, 0);
}

/* After an error, the state keeps the size that it had. */
static inline cl_int cltune_resize(cltune_state *state, const long long *size)
{
    if (!state)
        return CL_INVALID_VALUE;
    cltune_lookup *lookup = (cltune_lookup *)state->chooser;
    const size_t size_bytes = (size_t)state->space->dimension_count * sizeof *size;
    const size_t all_bytes = (size_t)state->space->buffer_count * sizeof *state->bytes;
    long long before[CLTUNE_MOST_DIMENSIONS];
    if (lookup->has_size && !memcmp(state->size, size, size_bytes))
        return CL_SUCCESS;
    memcpy(before, state->size, size_bytes);
    memcpy(lookup->bytes, state->bytes, all_bytes);
    memcpy(state->size, size, size_bytes);
    const cl_int error = cltune_check_size(lookup);
    if (error != CL_SUCCESS) {
        memcpy(state->size, before, size_bytes);
        memcpy(state->bytes, lookup->bytes, all_bytes);
        return error;
    }
    lookup->has_size = 1;
    state->is_prepared[CLTUNE_RUN] = state->is_prepared[CLTUNE_ENQUEUE] = 0;
    return CL_SUCCESS;
}

static inline cl_int cltune_open_lookup(cltune_state *state, const cltune_results *stored, const long long *size)
{
    const size_t results = (size_t)stored->result_count, parameters = (size_t)stored->parameter_count;
    const size_t numbers = 2 * parameters + (size_t)state->space->buffer_count, ranks = (2 + CLTUNE_NOMINEES) * results;
    cltune_lookup *lookup = (cltune_lookup *)calloc(1, sizeof *lookup + ranks * sizeof(cltune_ranked) + numbers * sizeof(long long)
                                                       + 2 * CLTUNE_DESCRIPTION + (size_t)stored->config_count);
    if (!lookup)
        return CL_OUT_OF_HOST_MEMORY;
    lookup->ranked = (cltune_ranked *)(lookup + 1);
    lookup->nearest = lookup->ranked + results;
    lookup->nominees = lookup->nearest + results;
    lookup->ours = (long long *)(lookup->ranked + ranks);
    lookup->theirs = lookup->ours + parameters;
    lookup->bytes = lookup->theirs + parameters;
    lookup->description = (char *)(lookup->ours + numbers);
    lookup->refused = lookup->description + 2 * CLTUNE_DESCRIPTION;
    lookup->state = state;
    lookup->stored = stored;
    state->chooser = lookup;
    state->choose = cltune_choose;
    state->facts = &lookup->device;
    state->dtype = stored->dtype;
    CLTUNE_TRY(cltune_describe_device(&lookup->device, state->device));
    /* Whoever tuned this model may have corrected its kind. */
    for (int i = stored->device_count - 1; i >= 0; i--)
        if (cltune_is(stored->devices[i].model, lookup->device.model.text))
            lookup->device.kind = stored->devices[i].kind;
    state->local_memory = lookup->device.local_memory;
    return stored->needs_float64 && !lookup->device.float64 ? CL_INVALID_DEVICE : cltune_resize(state, size);
}

static inline cl_int cltune_tell_choice(cltune_state *state, int call, cltune_choice *choice)
{
    if (!state || (call != CLTUNE_RUN && call != CLTUNE_ENQUEUE))
        return CL_INVALID_VALUE;
    CLTUNE_TRY(cltune_prepare(state, call, 0));
    if (choice) {
        cltune_lookup *lookup = (cltune_lookup *)state->chooser;
        const cltune_plan *plan = &state->plans[call];
        lookup->call = call;
        cltune_describe_plan(lookup, plan);
        choice->config = lookup->description + call * CLTUNE_DESCRIPTION;
        choice->match = plan->match;
        choice->tuned_on = plan->tuned_on;
        choice->source = state->programs[plan->source].text;
    }
    return CL_SUCCESS;
}
