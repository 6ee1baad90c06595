/* Picks a config for a device and a size from stored results, as `tuner.best` does. */

/* What `prepare` tells. The texts stay valid until the state's next call, and are empty after an error. */
typedef struct {
    const char *config;   /* such as "vec=4 group=256 memory_in=pinned" */
    const char *match;    /* the step of the lookup that answered, such as "same_vendor" */
    const char *tuned_on; /* the device and driver of that result, or "" */
    const char *source;   /* the OpenCL C that was built */
} cltune_choice;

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

/* Comparing it with the plain config */

/* Whether a plan's source can run at a size for a test. A dimension with one value has no say in the source. */
static inline int cltune_runs_at(const cltune_lookup *lookup, const cltune_plan *plan, const long long *size)
{
    const cltune_state *state = lookup->state;
    long long for_source[CLTUNE_MOST_DIMENSIONS];
    for (int i = 0; i < state->space->dimension_count; i++)
        for_source[i] = state->space->comparison->shortest[i] < 0 ? size[i] : state->size[i];
    cltune_values values = cltune_values_of(state, size, plan->parameters);
    return lookup->stored->takes(&values) && lookup->stored->fits(&values) && !values.overflow
           && cltune_source_for(lookup, for_source, plan->config) == plan->source;
}

/* Changes one length of `size`, if both plans can then run. Returns whether they can. */
static inline int cltune_try_length(const cltune_lookup *lookup, const cltune_plan *plans, long long *size, int dimension, long long length)
{
    const long long before = size[dimension];
    size[dimension] = length;
    const int can_run = cltune_runs_at(lookup, &plans[0], size) && cltune_runs_at(lookup, &plans[1], size);
    size[dimension] = can_run ? length : before;
    return can_run;
}

/* Returns whether the length is longer than all before, more ragged, or short and under half of any. */
static inline int cltune_note_length(cltune_compared *known, int dimension, long long length)
{
    const long long alignment = cltune_min(length & -length, CLTUNE_REMAINDER);
    const int is_first = !known->longest[dimension], is_longer = length > known->longest[dimension];
    const int is_shorter = length < CLTUNE_SHORT && 2 * length < known->shortest[dimension];
    const int is_more_ragged = alignment < known->alignment[dimension];
    if (is_longer)
        known->longest[dimension] = length;
    if (is_first || is_shorter)
        known->shortest[dimension] = length;
    if (is_first || is_more_ragged)
        known->alignment[dimension] = alignment;
    return is_longer || is_shorter || is_more_ragged;
}

/* `plans` has the config's and the plain one. It tests what `known` does not cover: longer, shorter or more ragged lengths. */
static inline cl_int cltune_compare_new_lengths(cltune_lookup *lookup, const cltune_plan *plans, cltune_compared *known)
{
    cltune_state *state = lookup->state;
    const long long *stated = state->space->comparison->shortest;
    long long shortest[CLTUNE_MOST_DIMENSIONS], longest[CLTUNE_MOST_DIMENSIONS], size[CLTUNE_MOST_DIMENSIONS];
    int is_new = 0, is_whole = 0;
    memcpy(shortest, state->size, sizeof shortest);
    for (int i = 0; i < state->space->dimension_count; i++) {
        const long long length = stated[i] < 0 ? CLTUNE_SHORT + state->size[i] % CLTUNE_REMAINDER : stated[i];
        if (length && length < state->size[i])
            cltune_try_length(lookup, plans, shortest, i, length);
    }
    for (int i = 0; i < state->space->dimension_count; i++) {
        const long long own = state->size[i], most = stated[i] < 0 ? CLTUNE_LONGEST_COMPARED + own % CLTUNE_REMAINDER : own;
        memcpy(size, shortest, sizeof size);
        if (own > known->longest[i] && !cltune_try_length(lookup, plans, size, i, cltune_min(own, most)))
            is_whole |= !cltune_try_length(lookup, plans, size, i, own);
        longest[i] = size[i];
        is_new |= cltune_note_length(known, i, own);
    }
    if (!is_new)
        return CL_SUCCESS;
    return cltune_compare(state, &plans[0], &plans[1], is_whole ? state->size : shortest, longest);
}

static inline cltune_compared *cltune_compared_before(cltune_lookup *lookup, const cltune_plan *plan)
{
    for (int i = 0; i < lookup->compared_count && i < CLTUNE_MOST_COMPARED; i++)
        if (lookup->compared[i].config == plan->config && lookup->compared[i].source == plan->source)
            return &lookup->compared[i];
    cltune_compared *known = &lookup->compared[lookup->compared_count++ % CLTUNE_MOST_COMPARED];
    memset(known, 0, sizeof *known);
    known->config = plan->config;
    known->source = plan->source;
    return known;
}

/* Whether the plan may run. `result` is where its config comes from, or NULL for the space's default. */
static inline int cltune_is_trusted(cltune_lookup *lookup, const cltune_plan *plan, const cltune_result *result)
{
    const cltune_results *stored = lookup->stored;
    const cltune_node *baselines = &stored->nodes[stored->baselines];
    const int can_compare = lookup->state->space->comparison->types != NULL;
    if (result && cltune_relation(lookup, result) == CLTUNE_SAME_DEVICE) {
        if (!result->is_outdated && (stored->is_built_in || cltune_is_same_size(lookup, result)))
            return 1;
        if (!can_compare && stored->was_checked)
            return 1;
    }
    cltune_plan plans[] = {*plan, *plan};
    plans[1].source = -1;
    for (int i = 0; i < baselines->count && plans[1].source < 0; i++) {
        plans[1].config = stored->entries[baselines->first + i].config;
        plans[1].parameters = cltune_config(lookup, plans[1].config);
        plans[1].source = cltune_source_for(lookup, lookup->state->size, plans[1].config);
    }
    if (plans[1].source < 0 || plans[1].config == plan->config)
        return 1;
    cltune_compared *known = cltune_compared_before(lookup, plan);
    if (known->is_wrong)
        return 0;
    const cl_int error = can_compare ? cltune_compare_new_lengths(lookup, plans, known) : CL_INVALID_VALUE;
    known->is_wrong = error != CL_SUCCESS;
    if (known->is_wrong)
        cltune_log_failure(lookup, plan, !can_compare ? "No test data can be made, and so this is not used: "
                                         : error == CL_INVALID_VALUE ? "The plain config's results differ from those of " : "The driver refused to launch ");
    return !known->is_wrong;
}

/* Takes the config if it fits the device and the size, builds, and is trusted. */
static inline int cltune_try(cltune_lookup *lookup, int config, cltune_host host, int objective, const cltune_result *result)
{
    cltune_state *state = lookup->state;
    const char *match = result ? cltune_match_name(lookup, result) : "default", *tuned_on = result ? lookup->stored->devices[result->device].label : "";
    const int source = config < 0 || lookup->refused[config] ? -1 : cltune_source_for(lookup, state->size, config);
    if (source < 0)
        return 0;
    cltune_plan plan = {config, source, CLTUNE_copy, CLTUNE_copy, 1, 1, 0, 0, cltune_config(lookup, config), match, tuned_on};
    if (lookup->call == CLTUNE_RUN && !cltune_is_resident(cltune_objective(lookup, objective))) {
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
    if (lookup->builds && !cltune_is_trusted(lookup, &plan, result))
        return 0;
    lookup->plan = plan;
    return 1;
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
    const int has_memory = !cltune_is_resident(rule->objective) && tuned->kind == lookup->device.kind;
    for (int i = -node->default_first; i < node->count; i++) {
        const cltune_host host = i < 0 ? lookup->default_memory : stored->entries[node->first + i].host;
        if (cltune_try(lookup, i < 0 ? lookup->default_config : stored->entries[node->first + i].config,
                       has_memory ? host : cltune_overridden(host, lookup->own_memory), -1, rule))
            return 1;
    }
    return 0;
}

static inline int cltune_try_entry(cltune_lookup *lookup, const cltune_result *search, const cltune_entry *entry)
{
    const cltune_stored_device *tuned = &lookup->stored->devices[search->device];
    const int moves = lookup->device.kind == CLTUNE_apu && tuned->kind == CLTUNE_dgpu;
    const cltune_host host = moves ? lookup->own_memory : entry->host;
    return cltune_try(lookup, entry->config, host, moves ? -1 : search->objective, search);
}

static inline double cltune_share_of(const cltune_speed *list, int result)
{
    while (list->result >= 0 && list->result != result)
        list++;
    return list->share;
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
                    nominee.key[0] *= cltune_share_of(stored->shares + stored->entries[entry].shares, searches[j].index);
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
    if (cltune_try(lookup, lookup->default_config, lookup->own_memory, -1, NULL))
        return CL_SUCCESS;
    for (int i = 0; i < stored->nodes[stored->baselines].count; i++)
        if (cltune_try(lookup, stored->entries[stored->nodes[stored->baselines].first + i].config, plain, -1, NULL))
            return CL_SUCCESS;
    return lookup->error;
}

/* What the header's own functions call */

/* As `Problem.default_direct`. Page-locked arrays need no staging, so `copy` stands for `pinned`. */
static inline void cltune_plan_direct(const cltune_lookup *lookup)
{
    cltune_state *state = lookup->state;
    cltune_plan *plan = &state->direct;
    *plan = state->plans[CLTUNE_RUN];
    plan->memory_in = plan->memory_out = state->is_discrete ? CLTUNE_copy : lookup->default_memory.memory_in;
    if (state->is_discrete && !lookup->stored->is_built_in)
        return;
    long long up = 0, down = 0;
    for (int i = 0; i < state->space->buffer_count; i++) {
        const int flags = state->space->buffers[i];
        up += (flags & CLTUNE_CUT) && (flags & CLTUNE_IN) ? state->bytes[i] : 0;
        down += (flags & CLTUNE_CUT) && (flags & CLTUNE_OUT) ? state->bytes[i] : 0;
    }
    const long long most = state->is_discrete && cltune_bytes(state, CLTUNE_INOUT, CLTUNE_CUT) <= up / 8
                               ? cltune_min(cltune_min(up, down) / CLTUNE_DIRECT_CHUNK_BYTES, CLTUNE_MOST_DIRECT_CHUNKS) : 1;
    plan->chunks = 1;
    plan->halo = 0;
    cltune_plan_chunks(lookup, plan, (int)most);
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
    state->is_discrete = lookup->device.kind == CLTUNE_dgpu;
    return stored->needs_float64 && !lookup->device.float64 ? CL_INVALID_DEVICE : cltune_resize(state, size);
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
