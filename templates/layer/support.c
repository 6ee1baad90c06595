/* Maps, hashes, text and files. */

#include "layer.h"

#include <fcntl.h>
#include <stdarg.h>
#include <sys/stat.h>
#include <unistd.h>

pthread_mutex_t state_lock = PTHREAD_MUTEX_INITIALIZER;

static void lock_state(void)
{
    pthread_mutex_lock(&state_lock);
}

static void unlock_state(void)
{
    pthread_mutex_unlock(&state_lock);
}

/* A forked child must not inherit the lock from another thread. */
__attribute__((constructor)) static void prepare_for_forks(void)
{
    pthread_atfork(lock_state, unlock_state, unlock_state);
}

struct Entry {
    const void *key;
    void *value;
    struct Entry *next;
};

static size_t bucket_of(const void *key)
{
    return (uint64_t)(uintptr_t)key * 0x9E3779B97F4A7C15u >> 54;
}

void *map_get(const Map *map, const void *key)
{
    for (struct Entry *entry = map->buckets[bucket_of(key)]; entry; entry = entry->next)
        if (entry->key == key)
            return entry->value;
    return NULL;
}

void map_set(Map *map, const void *key, void *value)
{
    struct Entry **link = &map->buckets[bucket_of(key)];
    while (*link && (*link)->key != key)
        link = &(*link)->next;
    struct Entry *entry = *link;
    if (value && !entry)
        entry = *link = allocate(sizeof *entry);
    if (value) {
        entry->key = key;
        entry->value = value;
    } else if (entry) {
        *link = entry->next;
        free(entry);
    }
}

void *locked_get(const Map *map, const void *key)
{
    pthread_mutex_lock(&state_lock);
    void *value = map_get(map, key);
    pthread_mutex_unlock(&state_lock);
    return value;
}

void locked_set(Map *map, const void *key, void *value)
{
    pthread_mutex_lock(&state_lock);
    map_set(map, key, value);
    pthread_mutex_unlock(&state_lock);
}

void *allocate(size_t bytes)
{
    void *memory = calloc(1, bytes ?: 1);
    if (!memory)
        abort();
    return memory;
}

char *text_of(const char *format, ...)
{
    char *text;
    va_list values;
    va_start(values, format);
    if (vasprintf(&text, format, values) < 0)
        abort();
    va_end(values);
    return text;
}

static uint64_t stirred(uint64_t hash)
{
    hash = (hash ^ hash >> 32) * 0xD6E8FEB86659FD93u;
    hash = (hash ^ hash >> 32) * 0xD6E8FEB86659FD93u;
    return hash ^ hash >> 32;
}

uint64_t hash_of(uint64_t seed, const void *bytes, size_t count)
{
    uint64_t hash = stirred(seed + count + 1), word;
    const char *next = bytes;
    for (; count >= sizeof word; count -= sizeof word, next += sizeof word) {
        memcpy(&word, next, sizeof word);
        hash = stirred(hash ^ word);
    }
    word = 0;
    if (count)
        memcpy(&word, next, count);
    return stirred(hash ^ word);
}

char *read_bytes(const char *path, size_t *count)
{
    struct stat facts;
    FILE *file = stat(path, &facts) == 0 && S_ISREG(facts.st_mode) ? fopen(path, "rbe") : NULL;
    if (!file)
        return NULL;
    char *bytes = allocate(facts.st_size + 1);
    /* One byte more shows a file that has grown meanwhile. */
    *count = fread(bytes, 1, facts.st_size + 1, file);
    fclose(file);
    if (*count == (size_t)facts.st_size)
        return bytes;
    free(bytes);
    return NULL;
}

char *read_file(const char *path)
{
    size_t count;
    return read_bytes(path, &count);
}

void write_bytes(const char *path, const void *bytes, size_t count)
{
    char *draft = text_of("%s.XXXXXX", path);
    const int file = mkostemp(draft, O_CLOEXEC);
    if (file >= 0) {
        const bool is_whole = write(file, bytes, count) == (ssize_t)count;
        if (close(file) || !is_whole || rename(draft, path))
            unlink(draft);
    }
    free(draft);
}

void write_file(const char *path, const char *text)
{
    write_bytes(path, text, strlen(text));
}

char *hex_of(const void *bytes, size_t count)
{
    char *text = allocate(2 * count + 1);
    for (size_t at = 0; at < count; at++)
        snprintf(text + 2 * at, 3, "%02x", ((const unsigned char *)bytes)[at]);
    return text;
}

char *device_words(cl_device_id device)
{
    char name[1024] = "", driver[1024] = "", version[1024] = "";
    cl_platform_id platform;
    CALL(clGetDeviceInfo, device, CL_DEVICE_NAME, sizeof name - 1, name, NULL);
    CALL(clGetDeviceInfo, device, CL_DRIVER_VERSION, sizeof driver - 1, driver, NULL);
    if (ASK(clGetDeviceInfo, device, CL_DEVICE_PLATFORM, platform))
        CALL(clGetPlatformInfo, platform, CL_PLATFORM_VERSION, sizeof version - 1, version, NULL);
    char *words = text_of("%s | %s | %s", name, driver, version);
    /* So it is one line, and needs no escapes in JSON. */
    for (char *letter = words; *letter; letter++)
        if (*letter < ' ' || *letter > '~' || *letter == '"' || *letter == '\\')
            *letter = '_';
    return words;
}

unsigned octave(uint64_t number)
{
    return 63 - __builtin_clzll(number | 1);
}
