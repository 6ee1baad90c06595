/* cltune's OpenCL layer. It sits between a program and its driver, and has two jobs:
 *
 *   With CLTUNE_RECORDING set to a folder, it records the program's launches and transfers there.
 *   With a folder of winners, it runs a winner in place of each launch that meets its conditions.
 *
 * A source with its options is known by a hash, its key. A recording counts in tallies: one for each
 * kernel and size, each call that makes buffers, and each kind of transfer of those buffers. A sample
 * is one launch, with its data before and after.
 *
 * Whatever fails in the layer, the program's own call goes to the driver as it was made.
 */

#define _GNU_SOURCE
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "opencl.h"

_Static_assert(sizeof(long) == 8, "The layer needs a 64-bit system");

/* loader.c */

/* The folders of the two jobs. Each is NULL if its job is off. */
extern const char *recording, *winners;
/* With CLTUNE_VERBOSE set, the layer says on standard error which winners run. */
extern bool is_verbose;
/* The dispatch table that serves an OpenCL object below this layer. */
void **table_below(const void *object);

static inline bool succeeded(cl_int status)
{
    return status == CL_SUCCESS;
}

#define CALL_FOR(object, name, ...) ((name##_function)table_below(object)[PLACE_##name])(__VA_ARGS__)
/* Calls the driver of the first argument. */
#define CALL(name, object, ...) CALL_FOR(object, name, object, ##__VA_ARGS__)
/* Reads one fact of a fixed size. It is true on success. */
#define ASK(name, object, what, fact) succeeded(CALL(name, object, what, sizeof(fact), &(fact), NULL))
/* Puts the function `on_NAME` into the table `hooks`. The compiler checks its type. */
#define HOOK(name) (hooks[PLACE_##name] = (void *)(name##_function){on_##name})

/* support.c */

/* Guards the maps and the reference counts. It is never held during a call of the driver. */
extern pthread_mutex_t state_lock;

typedef struct {
    struct Entry *buckets[1024];
} Map;
void *map_get(const Map *map, const void *key);
/* A value of NULL removes the key. */
void map_set(Map *map, const void *key, void *value);
/* The same, for a caller that does not hold the lock. */
void *locked_get(const Map *map, const void *key);
void locked_set(Map *map, const void *key, void *value);

/* Ends the process if there is no memory, because a lost argument would give a wrong launch. */
void *allocate(size_t bytes);
char *text_of(const char *format, ...) __attribute__((format(printf, 1, 2), nonnull(1)));
uint64_t hash_of(uint64_t seed, const void *bytes, size_t count);
#define MIX(hash, value) ((hash) = hash_of(hash, &(value), sizeof(value)))
/* Returns NULL if it is no readable, regular file. A zero follows the bytes. */
char *read_bytes(const char *path, size_t *count);
char *read_file(const char *path);
/* Other processes see all of the bytes, or no file. */
void write_bytes(const char *path, const void *bytes, size_t count);
void write_file(const char *path, const char *text);
char *hex_of(const void *bytes, size_t count);
/* The device's name and its driver's versions, as `driver_words` in opencl/discovery.py has them. */
char *device_words(cl_device_id device);
/* The power of two at or below a number, as its exponent. */
unsigned octave(uint64_t number);

/* sources.c */

typedef struct {
    const char *name, *text;
} Header;
/* The source with the text of each included file in its place. NULL if that cannot be known. */
char *whole_source(const char *source, const char *options, const Header *headers, size_t header_count);
/* The options as one line, without `-I`. */
char *plain_options(const char *options);
/* The program's options, and those that a driver would add from the environment. */
char *all_options(const char *options);

/* programs.c */

/* The outcome of building a program. Its kernels share it. */
typedef struct {
    atomic_int references;
    /* A hash of the whole source and the options. */
    uint64_t key;
    /* If it was built for some devices only, these. */
    cl_device_id *devices;
    cl_uint device_count;
    struct Winner *winners;
    /* Whether CLTUNE_VERBOSE has said that it has none. */
    atomic_bool was_shown;
} Build;

/* Where a kernel's code comes from. frontends/capture/recording.py has the same list. */
typedef enum { FROM_SOURCE, FROM_BINARY, FROM_ELSEWHERE } Origin;
typedef struct Program Program;

void hook_programs(void **hooks);
/* The program that a new kernel belongs to, or NULL. It stays known until `drop_program`. */
Program *hold_program(cl_program handle);
void drop_program(Program *program);
/* NULL unless the program's source is known. */
Build *hold_build(const Program *program);
void drop_build(Build *build);
Origin origin_of(const Program *program);
/* 0 unless it was made from a binary. */
uint64_t binary_hash_of(const Program *program);

/* kernels.c */

typedef struct {
    enum { UNSET, BYTES, NO_BYTES, SHARED_POINTER } kind;
    size_t size, room;
    unsigned char *bytes;
} Argument;

typedef struct {
    cl_kernel handle;
    int references;
    cl_program program_handle;
    Program *program;
    Build *build;
    char *name;
    /* Whether its arguments are kept: while recording, or if it has a winner. */
    bool is_followed;
    /* Whether it may reach memory that is none of its arguments. */
    bool has_hidden_memory;
    cl_uint count;
    Argument arguments[];
} Kernel;

typedef struct {
    cl_command_queue queue;
    cl_device_id device;
    Kernel *kernel;
    cl_uint rank;
    /* Zeros stand for no offset, and for a local size that the driver chooses. */
    size_t offset[3], global[3], local[3];
    cl_uint waits;
    const cl_event *wait_list;
} Launch;

/* True while the driver calls the program back. The layer must then neither wait nor build. */
extern _Thread_local bool is_in_a_callback;

void hook_kernels(void **hooks);
/* Whether all its arguments are set, and the layer knows each one's value. */
bool has_plain_arguments(const Kernel *kernel);
/* The OpenCL object that an argument would be, if it is one. */
void *object_in(const Argument *argument);

/* memory.c */

/* Bytes in a buffer. With no buffer, they are the host's, and `start` is their address. */
typedef struct {
    cl_mem buffer;
    size_t start, size;
} Region;
typedef enum { APART, SAME, OVERLAPPING } Relation;

void hook_memory(void **hooks);
bool find_region(cl_mem memory, Region *region);
Relation relation_of(Region one, Region other);
/* While recording: the tally of a buffer or an image, or NULL for anything else. */
struct Tally *tally_of_memory(const void *object);
bool is_sampler(const void *object);

/* swap.c */

struct Winner *load_winners(uint64_t key);
void free_winners(struct Winner *first);
bool has_winner(const Build *build, const char *kernel);
/* Returns false if the original must run. Nothing has been enqueued then. */
bool enqueue_winner(const Launch *launch, cl_event *event);

/* tallies.c */

enum { TRACKED_ARGUMENTS = 64, KEPT_SAMPLES = 3 };
typedef _Atomic uint64_t Counter;

/* Counts commands of one kind. frontends/capture/recording.py has the same layout. */
typedef struct Tally {
    Counter key, count, bytes, swapped;
    /* The commands whose time is known, and their sum. */
    Counter timed, nanoseconds;
    /* For launches: a bit for each argument whose value has changed. */
    Counter varying;
    Counter is_sampling, sample_bytes[KEPT_SAMPLES];
    _Atomic uint32_t first_values[TRACKED_ARGUMENTS];
} Tally;

/* A file that all processes of the program map. It needs no saving, so it outlives a crash. */
typedef struct {
    /* cltune sets these four. */
    uint64_t capacity, most_bytes, refuses_binaries, hashes_reads;
    /* `read_hash` adds up the hashes of what blocking reads gave. */
    Counter used_bytes, processes, read_hash;
    Tally tallies[];
} Table;

extern Table *table;
bool open_table(void);
/* Returns NULL if the table is full. Whoever makes a new tally must describe it. */
Tally *tally_for(uint64_t key, bool *is_new);
void describe(const Tally *tally, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Counts a command, and takes its time once it has ended. The program gets the event if it asked. */
void count_command(Tally *tally, cl_event own, cl_event *event);
/* Counts a call that was timed on the host. */
void count_call(Tally *tally, uint64_t nanoseconds);
uint64_t nanoseconds_now(void);
/* Without `all`, it stops at the first command that has not ended. */
void collect_times(bool all);
void hook_queues(void **hooks);
/* Waits for all that a launch would wait for. Returns false if that might never end. */
bool wait_until_ready(const Launch *launch);

/* transfers.c */

void hook_transfers(void **hooks);

/* samples.c */

typedef struct Sample Sample;
Tally *tally_of_launch(const Launch *launch);
/* Saves the data before a launch. Returns NULL if this launch is not to be kept. */
Sample *begin_sample(const Launch *launch, Tally *tally);
/* Adds the data after it, if it was enqueued. */
void end_sample(Sample *sample, bool was_enqueued);
