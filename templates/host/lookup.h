/* Picks a config for a device and a size from stored results, as `tuner.best` does. */

/* What `prepare` tells. The texts stay valid until the state's next call, and are empty after an error. */
typedef struct {
    const char *config;   /* such as "vec=4 group=256 memory_in=pinned" */
    const char *match;    /* the step of the lookup that answered, such as "same_vendor" */
    const char *tuned_on; /* the device and driver of that result, or "" */
    const char *source;   /* the OpenCL C that was built */
} cltune_choice;

/* Putting the results in order */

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
    for (int i = 0; i < lookup->state->space->dimension_count; i++)
        if (!is_alike && stored->class_dimensions >> i & 1 && (size[i] == plain[i]) != (other[i] == plain[i]))
            return 0;
    if (!cltune_default_at(lookup, is_alike ? size : other, result->dtype, lookup->their_default))
        return 0;
    for (int i = 0; i < stored->parameter_count; i++)
        if (!stored->parameters[i].is_switch && lookup->our_default[i] != lookup->their_default[i])
            return 0;
    return 1;
}

static inline int cltune_has_like_vectors(const cltune_lookup *lookup, const cltune_result *result)
{
    const int width = lookup->stored->devices[result->device].vector_width;
    return !width || width == lookup->device.vector_width;
}

static inline int cltune_is_relevant(const cltune_lookup *lookup, const cltune_result *result)
{
    if (lookup->relations[result->device] == CLTUNE_UNRELATED)
        return 0;
    if (cltune_is_same_size(lookup, result))
        return 1;
    if (lookup->stored->default_config && !cltune_has_like_vectors(lookup, result))
        return 0;
    return result->serves_other_sizes && cltune_is_of_one_class(lookup, result);
}

static inline int cltune_compare_keys(const void *first, const void *second)
{
    const double *a = ((const cltune_ranked *)first)->key, *b = ((const cltune_ranked *)second)->key;
    for (int i = 0; i < CLTUNE_KEY_PARTS; i++)
        if (a[i] != b[i])
            return a[i] < b[i] ? -1 : 1;
    return 0;
}

/* Sorts the relevant results by `sort_key` of tuner/runtime/relevance.py. Returns their number. */
static inline int cltune_rank_results(cltune_lookup *lookup)
{
    int count = 0, is_alike;
    long long nearest[CLTUNE_MOST_DIMENSIONS];
    for (int i = 0; i < lookup->stored->result_count; i++) {
        const cltune_result *result = &lookup->stored->results[i];
        if (!cltune_is_relevant(lookup, result))
            continue;
        cltune_ranked *ranked = &lookup->ranked[count++];
        ranked->result = result;
        ranked->key[0] = result->is_other_objective;
        ranked->key[1] = !cltune_has_like_vectors(lookup, result);
        ranked->key[2] = lookup->relations[result->device];
        ranked->key[3] = result->is_outdated;
        ranked->key[4] = !cltune_is_same_size(lookup, result);
        ranked->key[5] = result->tier[lookup->call];
        ranked->key[6] = cltune_nearest_size(lookup, result, nearest, &is_alike);
        ranked->key[7] = result->tie_break[lookup->call];
    }
    qsort(lookup->ranked, (size_t)count, sizeof *lookup->ranked, cltune_compare_keys);
    return count;
}

/* What serves where no result does */

static inline cltune_host cltune_overridden(cltune_host host, cltune_host other)
{
    host.memory_in = other.memory_in < 0 ? host.memory_in : other.memory_in;
    host.memory_out = other.memory_out < 0 ? host.memory_out : other.memory_out;
    host.chunks = other.chunks < 0 ? host.chunks : other.chunks;
    return host;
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

/* As `Problem._useful_chunks`. */
static inline int cltune_useful_chunks(const cltune_state *state, int most)
{
    /* The bytes that are cut into chunks: all, less those that are not. */
    const long long up = cltune_bytes(state, CLTUNE_IN, 0) - cltune_bytes(state, CLTUNE_IN, CLTUNE_CUT);
    const long long down = cltune_bytes(state, CLTUNE_OUT, 0) - cltune_bytes(state, CLTUNE_OUT, CLTUNE_CUT);
    const long long count = cltune_min(cltune_min(up, down) / CLTUNE_USEFUL_CHUNK_BYTES, most);
    return count && cltune_bytes(state, CLTUNE_INOUT, CLTUNE_CUT) <= up / 8 ? (int)count : 1;
}

/* As `Problem.default_memory`. */
static inline int cltune_default_strategy(const cltune_device *device, double bytes)
{
    if (device->kind == CLTUNE_dgpu)
        return bytes >= CLTUNE_WORTH_PINNING_BYTES ? CLTUNE_pinned : CLTUNE_copy;
    const int allocates = device->known_vendor == CLTUNE_Arm || device->known_vendor == CLTUNE_NVIDIA;
    return device->kind == CLTUNE_apu && allocates ? CLTUNE_alloc_host : CLTUNE_use_host;
}

/* Finds the strategies that suit this kind of device, and those that have won on this very device. */
static inline void cltune_find_memory(cltune_lookup *lookup)
{
    const cltune_results *stored = lookup->stored;
    const double bytes = (double)cltune_bytes(lookup->state, CLTUNE_INOUT, 0);
    const int strategy = cltune_default_strategy(&lookup->device, bytes);
    const int is_staged = strategy == CLTUNE_pinned && stored->is_built_in;
    const cltune_host plain = {strategy, strategy, is_staged ? cltune_useful_chunks(lookup->state, CLTUNE_MOST_STAGED_CHUNKS) : 1};
    lookup->default_memory = lookup->own_memory = plain;
    if (lookup->device.kind != CLTUNE_dgpu) {
        for (int i = 0; i < stored->device_count; i++)
            if (lookup->relations[i] == CLTUNE_SAME_DEVICE)
                lookup->own_memory = cltune_overridden(plain, stored->devices[i].latest);
        return;
    }
    double least = CLTUNE_ALIKE * CLTUNE_ALIKE;
    for (int i = 0; i < stored->result_count; i++) {
        const cltune_result *result = &stored->results[i];
        if (!result->bytes || lookup->relations[result->device] > CLTUNE_OTHER_DRIVER)
            continue;
        const double factor = result->bytes > bytes ? result->bytes / bytes : bytes / result->bytes;
        if (factor < least) {
            least = factor;
            lookup->own_memory = cltune_overridden(plain, result->winner);
        }
    }
}

static inline void cltune_find_default(cltune_lookup *lookup)
{
    const cltune_results *stored = lookup->stored;
    const size_t bytes = (size_t)stored->parameter_count * sizeof(long long);
    lookup->default_config = -1;
    if (!cltune_default_at(lookup, lookup->state->size, stored->dtype, lookup->our_default))
        return;
    for (int i = 0; i < stored->parameter_count; i++)
        lookup->their_default[i] = lookup->our_default[i] == CLTUNE_UNSTATED ? stored->configs[i] : lookup->our_default[i];
    for (int i = 0; i < stored->config_count && lookup->default_config < 0; i++)
        if (!memcmp(lookup->their_default, cltune_config(lookup, i), bytes))
            lookup->default_config = i;
}

/* Trying one config after another */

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
    if (axis < 0 || wanted < 2)
        return 1;
    memcpy(size, state->size, sizeof size);
    cltune_values values = cltune_values_of(state, size, plan->parameters);
    const long long total = size[axis];
    if (lookup->stored->halo(&values) < 0)
        return 1;
    plan->halo = lookup->stored->halo(&values);
    const long long most = cltune_min(cltune_bytes(state, CLTUNE_CUT, 0) / CLTUNE_LEAST_CHUNK_BYTES, total / cltune_max(1, 2 * plan->halo));
    for (size_t i = 0; i < sizeof counts / sizeof *counts && counts[i] <= cltune_min(most, wanted); i++)
        count = counts[i];
    plan->step = cltune_ceil_div(total, count);
    if (plan->step >= 4 * CLTUNE_ROUND_ROWS)
        plan->step += cltune_mod(-plan->step, CLTUNE_ROUND_ROWS);
    plan->chunks = (int)cltune_ceil_div(total, plan->step);
    for (int number = 0; number < plan->chunks; number++) {
        size[axis] = cltune_chunk_of(plan, total, number).rows;
        if (!lookup->stored->takes(&values) || cltune_source_for(lookup, size, plan->config) != plan->source)
            plan->chunks = 1;
    }
    return (int)count;
}

/* Gives the plan those of the strategies and chunks that the device and the size allow. */
static inline void cltune_plan_memory(const cltune_lookup *lookup, cltune_plan *plan, cltune_host host)
{
    plan->memory_in = cltune_strategy_for(lookup, host.memory_in, cltune_bytes(lookup->state, CLTUNE_IN, 0));
    plan->memory_out = cltune_strategy_for(lookup, host.memory_out, cltune_bytes(lookup->state, CLTUNE_OUT, CLTUNE_IN));
    plan->chunks = 1;
    plan->halo = 0;
    plan->chunks_asked = cltune_plan_chunks(lookup, plan, host.chunks);
}

static inline const char *cltune_match_name(const cltune_lookup *lookup, const cltune_result *result)
{
    static const char *const names[] = {CLTUNE_RELATION_NAMES};
    if (!result)
        return "default";
    if (result->is_other_objective)
        return "other_objective";
    const int relation = lookup->relations[result->device];
    if (relation == CLTUNE_SAME_DEVICE && result->is_rule)
        return "rule";
    return relation == CLTUNE_SAME_DEVICE && cltune_is_same_size(lookup, result) ? "exact" : names[relation];
}

/* Takes the entry if it fits the device and the size, builds, and is trusted. `result` is NULL for a default. */
static inline int cltune_try(cltune_lookup *lookup, cltune_entry entry, const cltune_result *result)
{
    cltune_state *state = lookup->state;
    if (entry.config < 0 || lookup->refused[entry.config])
        return 0;
    const int source = cltune_source_for(lookup, state->size, entry.config);
    if (source < 0)
        return 0;
    cltune_plan plan = {entry.config, source, CLTUNE_copy, CLTUNE_copy, 1, 1, 0, 0, cltune_config(lookup, entry.config),
                        cltune_match_name(lookup, result), result ? lookup->stored->devices[entry.device].label : ""};
    if (lookup->call == CLTUNE_RUN && lookup->stored->has_memory)
        cltune_plan_memory(lookup, &plan, entry.host);
    const int is_new = !state->programs[source].program;
    const cl_int error = lookup->builds ? cltune_build(state, source) : CL_SUCCESS;
    if (error != CL_SUCCESS) {
        lookup->error = error;
        if (is_new)
            cltune_log_failure(lookup, &plan, "\nThat was the failed build of ");
        return 0;
    }
    if (lookup->builds && !cltune_is_trusted(lookup, &plan, result))
        return 0;
    lookup->plan = plan;
    return 1;
}

/* Walks the result's tree to the leaf for this size, and tries the entries there. */
static inline int cltune_try_result(cltune_lookup *lookup, const cltune_result *result)
{
    const cltune_results *stored = lookup->stored;
    const int relation = lookup->relations[result->device];
    const cltune_node *node = &stored->nodes[result->nodes[relation]];
    while (node->product) {
        double product = 1;
        for (const char *at = node->product; *at; at++)
            product *= (double)lookup->state->size[*at - '0'];
        node = &stored->nodes[product <= node->at_most ? node->then_node : node->else_node];
    }
    const int has_memory = result->has_memory && relation != CLTUNE_OTHER_KIND;
    const cltune_entry by_default = {lookup->default_config, result->device, has_memory ? lookup->default_memory : lookup->own_memory};
    if (node->default_first && cltune_try(lookup, by_default, result))
        return 1;
    for (int i = 0; i < node->count; i++) {
        cltune_entry entry = stored->entries[node->first + i];
        if (!has_memory)
            entry.host = lookup->own_memory;
        if (cltune_try(lookup, entry, result))
            return 1;
    }
    return 0;
}

/* Leaves the first config that fits in the lookup's plan. With `builds`, it must also build. */
static inline cl_int cltune_find(cltune_lookup *lookup, int call, int builds)
{
    const cltune_node *baselines = &lookup->stored->nodes[lookup->stored->baselines];
    lookup->call = call;
    lookup->builds = builds;
    lookup->error = CL_INVALID_VALUE;
    cltune_find_memory(lookup);
    cltune_find_default(lookup);
    const int count = cltune_rank_results(lookup);
    for (int i = 0; i < count; i++)
        if (cltune_try_result(lookup, lookup->ranked[i].result))
            return CL_SUCCESS;
    const cltune_entry by_default = {lookup->default_config, 0, lookup->own_memory};
    if (cltune_try(lookup, by_default, NULL))
        return CL_SUCCESS;
    /* The default may need matrix instructions that the driver lacks. Try the one without them. */
    const long long capability = lookup->device.compute_capability;
    lookup->device.compute_capability = 0;
    cltune_find_default(lookup);
    lookup->device.compute_capability = capability;
    const cltune_entry plainer = {lookup->default_config, 0, lookup->own_memory};
    if (plainer.config != by_default.config && cltune_try(lookup, plainer, NULL))
        return CL_SUCCESS;
    for (int i = 0; i < baselines->count; i++)
        if (cltune_try(lookup, lookup->stored->entries[baselines->first + i], NULL))
            return CL_SUCCESS;
    return lookup->error;
}

/* What the header's own functions call */

/* As `Problem.default_direct`. Page-locked arrays need no staging, so `copy` stands for `pinned`. */
static inline cltune_host cltune_default_direct(const cltune_lookup *lookup)
{
    const cltune_state *state = lookup->state;
    cltune_host host = {CLTUNE_copy, CLTUNE_copy, state->plans[CLTUNE_RUN].chunks_asked};
    if (!state->is_discrete)
        return lookup->default_memory;
    /* A header checks no chunks, so a user's kernel keeps those of its search. */
    if (lookup->stored->is_built_in)
        host.chunks = cltune_useful_chunks(state, CLTUNE_MOST_DIRECT_CHUNKS);
    return host;
}

static inline void cltune_plan_direct(const cltune_lookup *lookup)
{
    cltune_plan *plan = &lookup->state->direct;
    cltune_host host = lookup->stored->direct;
    *plan = lookup->state->plans[CLTUNE_RUN];
    if (!lookup->stored->has_one_result)
        host = cltune_default_direct(lookup);
    else if (cltune_is(plan->match, "default"))
        host.chunks = 1;
    cltune_plan_memory(lookup, plan, host);
}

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
    if (call == CLTUNE_RUN)
        cltune_plan_direct(lookup);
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
    memcpy(lookup->bytes_before, state->bytes, all_bytes);
    memcpy(state->size, size, size_bytes);
    const cl_int error = cltune_check_size(lookup);
    if (error != CL_SUCCESS) {
        memcpy(state->size, before, size_bytes);
        memcpy(state->bytes, lookup->bytes_before, all_bytes);
        return error;
    }
    lookup->has_size = 1;
    state->is_prepared[CLTUNE_RUN] = state->is_prepared[CLTUNE_ENQUEUE] = 0;
    return CL_SUCCESS;
}

static inline void cltune_relate_devices(cltune_lookup *lookup)
{
    const cltune_results *stored = lookup->stored;
    /* Whoever tuned this model may have corrected its kind. */
    for (int i = stored->device_count - 1; i >= 0; i--)
        if (cltune_is_same_model(&lookup->device, &stored->devices[i]))
            lookup->device.kind = stored->devices[i].kind;
    for (int i = 0; i < stored->device_count; i++) {
        const int relation = cltune_relation(&lookup->device, &stored->devices[i]);
        lookup->relations[i] = stored->has_one_result && relation > CLTUNE_SAME_KIND ? (int)CLTUNE_SAME_KIND : relation;
    }
}

static inline cl_int cltune_open_lookup(cltune_state *state, const cltune_results *stored, const long long *size)
{
    const size_t results = (size_t)stored->result_count, devices = (size_t)stored->device_count;
    const size_t parameters = (size_t)stored->parameter_count, numbers = 2 * parameters + (size_t)state->space->buffer_count;
    cltune_lookup *lookup = (cltune_lookup *)calloc(1, sizeof *lookup + results * sizeof(cltune_ranked) + numbers * sizeof(long long)
                                                       + devices * sizeof(int) + 2 * CLTUNE_DESCRIPTION + (size_t)stored->config_count);
    if (!lookup)
        return CL_OUT_OF_HOST_MEMORY;
    lookup->ranked = (cltune_ranked *)(lookup + 1);
    lookup->our_default = (long long *)(lookup->ranked + results);
    lookup->their_default = lookup->our_default + parameters;
    lookup->bytes_before = lookup->their_default + parameters;
    lookup->relations = (int *)(lookup->our_default + numbers);
    lookup->description = (char *)(lookup->relations + devices);
    lookup->refused = lookup->description + 2 * CLTUNE_DESCRIPTION;
    lookup->state = state;
    lookup->stored = stored;
    state->chooser = lookup;
    state->choose = cltune_choose;
    state->facts = &lookup->device;
    state->dtype = stored->dtype;
    CLTUNE_TRY(cltune_describe_device(&lookup->device, state->device));
    cltune_relate_devices(lookup);
    /* NVIDIA's count for a kernel is too high, and its driver refuses one that needs too much. */
    state->local_memory = cltune_starts(lookup->device.driver.text, "NVIDIA") ? 0 : lookup->device.local_memory;
    state->is_discrete = lookup->device.kind == CLTUNE_dgpu;
    if (stored->needs_float64 && !lookup->device.float64)
        return CL_INVALID_DEVICE;
    CLTUNE_TRY(cltune_resize(state, size));
    return stored->has_one_result ? cltune_prepare(state, CLTUNE_RUN, 0) : CL_SUCCESS;
}

static inline cl_int cltune_tell_choice(cltune_state *state, int call, cltune_choice *choice)
{
    if (choice)
        choice->config = choice->match = choice->tuned_on = choice->source = "";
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
