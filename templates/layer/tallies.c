/* Counts and times a recording's commands. It keeps sums, so a long run takes no more room. */

#include "layer.h"

#include <fcntl.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

/* A driver keeps memory for each event. Commands past this many are counted, and not timed. */
enum { MOST_PENDING = 1 << 16 };
enum { PATIENCE_NANOSECONDS = 1000000000, MOST_FAILED_WAITS = 3 };

typedef struct Pending {
    cl_event event;
    Tally *tally;
    struct Pending *next;
} Pending;

Table *table;
/* The commands that are not timed yet, the oldest first. */
static Pending *pending, **pending_end = &pending;
static atomic_int pending_count, open_user_events;

static void forget_pending(void)
{
    pending = NULL;
    pending_end = &pending;
}

bool open_table(void)
{
    char *path = text_of("%s/tallies", recording);
    const int file = open(path, O_RDWR | O_CLOEXEC);
    struct stat facts;
    free(path);
    if (file < 0)
        return false;
    const bool is_whole = fstat(file, &facts) == 0 && (size_t)facts.st_size > sizeof(Table);
    table = is_whole ? mmap(NULL, facts.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
    close(file);
    if (table == MAP_FAILED || sizeof(Table) + table->capacity * sizeof(Tally) != (size_t)facts.st_size)
        return false;
    table->processes++;
    /* A forked child must not ask for its parent's events. */
    pthread_atfork(NULL, NULL, forget_pending);
    return true;
}

Tally *tally_for(uint64_t key, bool *is_new)
{
    /* An empty place has the key 0. */
    key = key ?: 1;
    for (uint64_t step = 0; step < table->capacity; step++) {
        Tally *tally = &table->tallies[(key + step) % table->capacity];
        uint64_t found = 0;
        *is_new = atomic_compare_exchange_strong(&tally->key, &found, key);
        if (*is_new || found == key)
            return tally;
    }
    return NULL;
}

void describe(const Tally *tally, const char *format, ...)
{
    char *fields, *path = text_of("%s/tallies.jsonl", recording);
    va_list values;
    va_start(values, format);
    if (vasprintf(&fields, format, values) < 0)
        abort();
    va_end(values);
    char *line = text_of("{\"key\": \"%016lx\", %s}\n", (uint64_t)tally->key, fields);
    /* One write, so that the lines of several processes do not mix. A full disk loses the line. */
    const int file = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    if (file >= 0) {
        (void)!write(file, line, strlen(line));
        close(file);
    }
    free(line);
    free(fields);
    free(path);
}

uint64_t nanoseconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (uint64_t)1000000000 + now.tv_nsec;
}

void count_call(Tally *tally, uint64_t nanoseconds)
{
    if (tally) {
        tally->count++;
        tally->timed++;
        tally->nanoseconds += nanoseconds;
    }
}

/* Returns false if the command has not ended yet. */
static bool take_time(const Pending *command)
{
    cl_int status = CL_COMPLETE;
    cl_ulong start, end;
    if (ASK(clGetEventInfo, command->event, CL_EVENT_COMMAND_EXECUTION_STATUS, status) && status > CL_COMPLETE)
        return false;
    if (ASK(clGetEventProfilingInfo, command->event, CL_PROFILING_COMMAND_START, start) &&
        ASK(clGetEventProfilingInfo, command->event, CL_PROFILING_COMMAND_END, end) && start && end >= start) {
        command->tally->timed++;
        command->tally->nanoseconds += end - start;
    }
    CALL(clReleaseEvent, command->event);
    return true;
}

void collect_times(bool all)
{
    /* The list is taken out, because the driver must not be called under the lock. */
    pthread_mutex_lock(&state_lock);
    Pending *left = pending, **old_end = pending_end, **link = &left;
    forget_pending();
    pthread_mutex_unlock(&state_lock);
    for (Pending *command; (command = *link);) {
        if (take_time(command)) {
            *link = command->next;
            free(command);
            pending_count--;
        } else if (all) {
            link = &command->next;
        } else {
            link = old_end;
            break;
        }
    }
    if (!left)
        return;
    /* What is left goes in front of what other threads have added meanwhile. */
    pthread_mutex_lock(&state_lock);
    if (!pending)
        pending_end = link;
    *link = pending;
    pending = left;
    pthread_mutex_unlock(&state_lock);
}

void count_command(Tally *tally, cl_event own, cl_event *event)
{
    if (event)
        *event = own;
    if (tally)
        tally->count++;
    if (tally && pending_count < MOST_PENDING) {
        if (event)
            CALL(clRetainEvent, own);
        Pending *command = allocate(sizeof *command);
        *command = (Pending){.event = own, .tally = tally};
        pending_count++;
        pthread_mutex_lock(&state_lock);
        *pending_end = command;
        pending_end = &command->next;
        pthread_mutex_unlock(&state_lock);
    } else if (!event) {
        CALL(clReleaseEvent, own);
    }
    collect_times(false);
}

static cl_command_queue on_clCreateCommandQueue(cl_context context, cl_device_id device, cl_ulong properties,
                                                cl_int *status)
{
    return CALL(clCreateCommandQueue, context, device, properties | CL_QUEUE_PROFILING_ENABLE, status);
}

static cl_command_queue on_clCreateCommandQueueWithProperties(cl_context context, cl_device_id device,
                                                              const cl_ulong *given, cl_int *status)
{
    size_t count = 0;
    while (given && given[count])
        count += 2;
    cl_ulong properties[count + 3], *end = properties;
    *end++ = CL_QUEUE_PROPERTIES;
    *end++ = CL_QUEUE_PROFILING_ENABLE;
    for (size_t at = 0; at < count; at += 2) {
        if (given[at] == CL_QUEUE_PROPERTIES) {
            properties[1] |= given[at + 1];
        } else {
            *end++ = given[at];
            *end++ = given[at + 1];
        }
    }
    *end = 0;
    return CALL(clCreateCommandQueueWithProperties, context, device, properties, status);
}

static cl_int on_clFinish(cl_command_queue queue)
{
    const cl_int status = CALL(clFinish, queue);
    collect_times(true);
    return status;
}

static cl_int on_clWaitForEvents(cl_uint count, const cl_event *events)
{
    const cl_int status = CALL_FOR(count && events ? events[0] : NULL, clWaitForEvents, count, events);
    collect_times(false);
    return status;
}

static cl_int on_clReleaseCommandQueue(cl_command_queue queue)
{
    collect_times(true);
    return CALL(clReleaseCommandQueue, queue);
}

static cl_event on_clCreateUserEvent(cl_context context, cl_int *status)
{
    cl_event event = CALL(clCreateUserEvent, context, status);
    open_user_events += event != NULL;
    return event;
}

static cl_int on_clSetUserEventStatus(cl_event event, cl_int value)
{
    const cl_int status = CALL(clSetUserEventStatus, event, value);
    open_user_events -= status == CL_SUCCESS;
    return status;
}

/* Enqueues a marker, and waits for it until the deadline. */
static bool passes_a_marker(cl_command_queue queue, cl_uint waits, const cl_event *wait_list, uint64_t deadline)
{
    cl_event marker;
    cl_int status = 1;
    if (CALL(clEnqueueMarkerWithWaitList, queue, waits, wait_list, &marker) != CL_SUCCESS)
        return false;
    CALL(clFlush, queue);
    while (ASK(clGetEventInfo, marker, CL_EVENT_COMMAND_EXECUTION_STATUS, status) && status > CL_COMPLETE &&
           nanoseconds_now() < deadline)
        usleep(100);
    CALL(clReleaseEvent, marker);
    return status == CL_COMPLETE;
}

bool wait_until_ready(const Launch *launch)
{
    static atomic_int failures;
    cl_command_queue queue = launch->queue;
    if (is_in_a_callback)
        return false;
    if (open_user_events <= 0) {
        const cl_int status = launch->waits ? CALL_FOR(queue, clWaitForEvents, launch->waits, launch->wait_list) : 0;
        return status == CL_SUCCESS && CALL(clFinish, queue) == CL_SUCCESS;
    }
    /* The program may set its user event only after this launch, or may never have used it. */
    const uint64_t deadline = nanoseconds_now() + PATIENCE_NANOSECONDS;
    const bool is_ready = failures < MOST_FAILED_WAITS && passes_a_marker(queue, 0, NULL, deadline) &&
                          passes_a_marker(queue, launch->waits, launch->wait_list, deadline);
    if (!is_ready && failures < MOST_FAILED_WAITS)
        failures++;
    return is_ready;
}

void hook_queues(void **hooks)
{
    HOOK(clCreateCommandQueue);
    HOOK(clCreateCommandQueueWithProperties);
    HOOK(clFinish);
    HOOK(clWaitForEvents);
    HOOK(clReleaseCommandQueue);
    HOOK(clCreateUserEvent);
    HOOK(clSetUserEventStatus);
}
