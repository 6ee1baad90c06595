/* Compares a config with the plain one on test data, because an untried driver may miscompute it. */

static inline double cltune_number_at(cltune_number_type type, const void *array, long long i)
{
    if (type.kind == 'f' && type.bytes == 2) {
        const int bits = ((const cl_ushort *)array)[i], exponent = bits >> 10 & 31, fraction = bits & 1023;
        return (bits >> 15 ? -1.0 : 1.0) * (exponent ? 1024 + fraction : 2 * fraction) * (double)(1LL << exponent) / (1 << 25);
    }
    if (type.kind == 'f')
        return type.bytes == 4 ? (double)((const float *)array)[i] : ((const double *)array)[i];
    switch (type.kind == 'i' ? -type.bytes : type.bytes) {
    case -1: return ((const cl_char *)array)[i];
    case -2: return ((const cl_short *)array)[i];
    case -4: return ((const cl_int *)array)[i];
    case -8: return (double)((const cl_long *)array)[i];
    case 2: return ((const cl_ushort *)array)[i];
    case 4: return ((const cl_uint *)array)[i];
    case 8: return (double)((const cl_ulong *)array)[i];
    }
    return ((const cl_uchar *)array)[i];
}

/* The same values for the same seed. All are positive, because a loop may never end on others. */
static inline void cltune_fill_with_test_data(cltune_number_type type, void *array, long long bytes, cl_uint seed)
{
    memset(array, 0, (size_t)bytes);
    for (long long i = 0, count = bytes / type.bytes; i < count; i++) {
        seed = seed * 1664525u + 1013904223u;
        double share = (double)(seed >> 16) / 65536;
        if (type.order)
            share = ((double)(type.order > 0 ? i : count - 1 - i) + share / 2) / (double)count;
        if (type.kind != 'f')
            ((cl_uchar *)array)[i * type.bytes] = (cl_uchar)(type.kind == 'b' ? 2 * share : 1 + 127 * share);
        else if (type.bytes == 2)
            ((cl_ushort *)array)[i] = (cl_ushort)(0x3000 + 0xC00 * share);
        else if (type.bytes == 4)
            ((float *)array)[i] = (float)(0.125 + share);
        else
            ((double *)array)[i] = 0.125 + share;
    }
}

static inline int cltune_are_close(cltune_number_type type, const void *got, const void *expected, long long bytes)
{
    const long long count = bytes / type.bytes;
    double mean = 0;
    for (long long i = 0; i < count; i++) {
        const double wanted = cltune_number_at(type, expected, i);
        /* That difference is not 0 for NaN and infinity. */
        if (wanted - wanted == 0)
            mean += (wanted < 0 ? -wanted : wanted) / (double)count;
    }
    for (long long i = 0; i < count; i++) {
        const double value = cltune_number_at(type, got, i), wanted = cltune_number_at(type, expected, i);
        const double slack = type.atol + type.rtol * (mean + (wanted < 0 ? -wanted : wanted));
        const int is_same = value == wanted || (value != value && wanted != wanted);
        if (!is_same && !(value >= wanted - slack && value <= wanted + slack))
            return 0;
    }
    return 1;
}

/* Allocates the arrays, and runs a plan on them. `test` has the size. Outputs start as `garbage`. */
static inline cl_int cltune_run_test(cltune_state *test, const cltune_plan *plan, void **arrays, int garbage)
{
    const cltune_space *space = test->space;
    const cltune_plan in_one_piece = {plan->config, plan->source, CLTUNE_copy, CLTUNE_copy, 1, 1, 0, 0, plan->parameters, "", ""};
    cltune_values values = cltune_values_of(test, test->size, plan->parameters);
    space->measure(&values, test->bytes);
    test->plans[CLTUNE_RUN] = in_one_piece;
    test->is_prepared[CLTUNE_RUN] = 0;
    CLTUNE_TRY(cltune_prepare(test, CLTUNE_RUN, 0));
    for (int i = 0; i < space->buffer_count; i++) {
        if (!(space->buffers[i] & CLTUNE_INOUT))
            continue;
        if (!(arrays[i] = malloc((size_t)test->bytes[i])))
            return CL_OUT_OF_HOST_MEMORY;
        if (space->buffers[i] & CLTUNE_IN) {
            cltune_fill_with_test_data(space->comparison->types[i], arrays[i], test->bytes[i], (cl_uint)i * 7919);
            continue;
        }
        /* Or else a value that this plan never writes could be right from the other one. */
        memset(arrays[i], garbage, (size_t)test->bytes[i]);
        CLTUNE_TRY(clEnqueueWriteBuffer(test->lanes[0].queue, test->lanes[0].used[i]->buffer, CL_TRUE, 0, (size_t)test->bytes[i], arrays[i], 0, NULL, NULL));
    }
    void *room = malloc(space->comparison->scalar_bytes + CLTUNE_PAGE);
    if (!room)
        return CL_OUT_OF_HOST_MEMORY;
    /* A vector among the scalars needs more alignment than malloc gives. */
    void *scalars = (char *)room + CLTUNE_PAGE - (uintptr_t)room % CLTUNE_PAGE;
    space->comparison->set_defaults(scalars);
    const cl_int error = cltune_run(test, arrays, scalars);
    free(room);
    return error;
}

/* Gives CL_SUCCESS if both agree at that size, or if the plain plan cannot run there. CL_INVALID_VALUE if they differ. */
static inline cl_int cltune_compare_at(cltune_state *state, const cltune_plan *plan, const cltune_plan *plain, const long long *size)
{
    const cltune_space *space = state->space;
    cltune_state *test;
    cl_int error = cltune_create(&test, space, state->context, state->device);
    void **expected = (void **)cltune_zeroed(2 * space->buffer_count, sizeof(void *), &error);
    if (error == CL_SUCCESS) {
        void **got = expected + space->buffer_count;
        /* The test has memory of its own, and borrows the programs. */
        cltune_program *unused = test->programs;
        test->programs = state->programs;
        test->facts = state->facts;
        test->dtype = state->dtype;
        test->local_memory = state->local_memory;
        memcpy(test->size, size, sizeof test->size);
        if (cltune_run_test(test, plain, expected, 0) == CL_SUCCESS) {
            error = cltune_run_test(test, plan, got, 0x7B);
            for (int i = 0; i < space->buffer_count && error == CL_SUCCESS; i++)
                if ((space->buffers[i] & CLTUNE_OUT) && !cltune_are_close(space->comparison->types[i], got[i], expected[i], test->bytes[i]))
                    error = CL_INVALID_VALUE;
        }
        test->programs = unused;
    }
    for (int i = 0; expected && i < 2 * space->buffer_count; i++)
        free(expected[i]);
    free(expected);
    cltune_release(&test);
    return error;
}

/* Compares with one dimension at a time at its length in `longest`, and the others as in `shortest`. */
static inline cl_int cltune_compare(cltune_state *state, const cltune_plan *plan, const cltune_plan *plain,
                                    const long long *shortest, const long long *longest)
{
    int count = 0;
    for (int i = 0; i < state->space->dimension_count; i++) {
        long long size[CLTUNE_MOST_DIMENSIONS];
        memcpy(size, shortest, sizeof size);
        size[i] = longest[i];
        if (longest[i] > shortest[i]) {
            CLTUNE_TRY(cltune_compare_at(state, plan, plain, size));
            count++;
        }
    }
    return count ? CL_SUCCESS : cltune_compare_at(state, plan, plain, shortest);
}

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
    if (result && lookup->relations[result->device] == CLTUNE_SAME_DEVICE) {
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
    if (!can_compare)
        cltune_log_failure(lookup, plan, "No test data can be made, and so this is not used: ");
    else if (error == CL_INVALID_VALUE)
        cltune_log_failure(lookup, plan, "The plain config's results differ from those of ");
    else if (error != CL_SUCCESS)
        cltune_log_failure(lookup, plan, "The driver refused to launch ");
    return !known->is_wrong;
}
