// A stand-in for CUPTI's sampling, with the layouts of cupti_pcsampling.h. A test says which offsets were hit.
#include <stdint.h>
#include <string.h>

typedef struct { uint32_t reason, samples; } Stall;
typedef struct {
    size_t size; uint64_t crc, offset; uint32_t function, pad; char *name; size_t count; Stall *stalls; uint32_t launch;
} Counter;
typedef struct {
    size_t size, capacity; uint64_t total, dropped; size_t count, remaining; uint64_t range; Counter *counters;
} Data;
typedef struct { int kind, status; union { uint64_t room[3]; Data *data; struct { size_t n; uint32_t *at; } list; }; } Attribute;
typedef struct { size_t size; void *private, *context; } Head;

int refusal, is_enabled;
uint64_t cubin_bytes, fetched_offset, last_offset;  // a cubin's size stands for its checksum
static const char *names[] = {"sample_count", "warps_issue_stalled_wait", "warps_issue_stalled_wait_not_issued"};
static Data *filling;
static size_t chosen_count;
static uint32_t chosen[3];

static void give(Data *data, uint64_t offset, uint32_t samples) {
    Counter *counter = &data->counters[0];
    counter->crc = cubin_bytes, counter->offset = offset, counter->count = chosen_count;
    for (size_t i = 0; i < chosen_count; i++) counter->stalls[i] = (Stall){chosen[i], samples};
    data->count = 1, data->remaining = 0;
}

int cuptiGetResultString(int status, const char **text) { *text = "CUPTI_ERROR_INSUFFICIENT_PRIVILEGES"; return 0; }
int cuptiGetCubinCrc(struct { size_t size, bytes; void *cubin; uint64_t crc; } *p) { p->crc = p->bytes; return 0; }
int cuptiPCSamplingEnable(Head *p) { is_enabled = !refusal; return refusal || !p->context; }
int cuptiPCSamplingGetNumStallReasons(struct { Head head; size_t *n; } *p) { *p->n = 3; return 0; }
int cuptiPCSamplingGetStallReasons(struct { Head head; size_t n; uint32_t *at; char **names; } *p) {
    for (size_t i = 0; i < p->n; i++) p->at[i] = i, strcpy(p->names[i], names[i]);
    return 0;
}
int cuptiPCSamplingSetConfigurationAttribute(struct { Head head; size_t n; Attribute *all; } *p) {
    for (Attribute *a = p->all; a < p->all + p->n; a++) {
        if (a->kind == 2) chosen_count = a->list.n, memcpy(chosen, a->list.at, 4 * a->list.n);
        if (a->kind == 8) filling = a->data;
    }
    return 0;
}
int cuptiPCSamplingGetData(struct { Head head; Data *data; } *p) { give(p->data, fetched_offset, 30); return 0; }
int cuptiPCSamplingDisable(Head *p) { give(filling, last_offset, 10), is_enabled = 0; return 0; }
