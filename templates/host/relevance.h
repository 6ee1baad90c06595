/* Which results say something about this device and size, and in which order. */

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
