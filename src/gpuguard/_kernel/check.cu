// Reads every operand of one operator, once and in place, and reports values outside their ranges.
// It can also copy an operand, with each bad value replaced.
// Header-free, so that NVRTC alone builds it. After an edit, run `python tools/build_ptx.py`.
// layout.py mirrors these structs, in which every field is 8 bytes wide.

typedef long long int64;
typedef unsigned long long uint64;

constexpr int MAX_OPERANDS = 8, MAX_RANK = 8;
enum Encoding { UNSIGNED, SIGNED, FLOAT };
enum Test { RANGE, OFFSETS, ROWS };

struct Operand {
  const void* data;
  void* copy;   // where to write a dense, sanitized copy, or null
  int64 count;  // the number of elements to read
  int64 width, copy_width, encoding, test;
  int64 low, high, has_ignored, ignored;  // `ignored` is also the replacement, and 0 if there is none
  int64 tag;                              // only the host reads it, from a result
  int64 dense;                            // whether element i lies at data[i]
  int64 skips_repeats;                    // whether a dimension with stride 0 is read only once
  int64 rank, sizes[MAX_RANK], strides[MAX_RANK];
};

struct Result {
  int64 launch;  // written last, and 0 until then
  int64 sequence, site, position, value;
  int64 operand[sizeof(Operand) / 8];  // a copy of the operand, so that the host keeps nothing for a launch
};

// It lies in mapped host memory. Atomic operations are not safe there, so it is only written with plain stores.
struct ResultBuffer {
  int64 latest_launch;
  int64 signature;    // the host uses it to tell that this memory is still its own
  Result results[1];  // a ring of `capacity`
};

// Device memory, one for each ResultBuffer. It starts as zeros and needs no clearing between launches.
struct Scratch {
  // Many threads may find a bad value. Only the first to put its launch's number in a latch writes a result.
  uint64 latches[2 * MAX_OPERANDS];
  // The number of results so far.
  uint64 sequence;
  // The lower half counts the blocks that have copied their offsets, and the upper half those that met a bad one.
  uint64 tally;
};

struct Arguments {
  volatile ResultBuffer* buffer;
  int64 launch, site;
  Scratch* scratch;
  int64 capacity;
  Operand operands[MAX_OPERANDS];
};

struct Bad {
  int64 position = -1, value = 0;
};

// Floats of any width become integers in the same order: -0.0 is 0, and NaN lies beyond infinity.
template <class Bits>
__device__ __forceinline__ int64 decode(Bits bits, int64 encoding) {
  const int64 magnitude = (int64)(~0ull >> (65 - 8 * sizeof(Bits)));
  const int64 value = bits;
  if (value >= 0 || encoding == SIGNED) return value;
  return encoding == FLOAT ? -(value & magnitude) : value & (magnitude << 1 | 1);
}

// Reads one element, whatever the width and the strides.
__device__ __forceinline__ int64 load(const Operand& operand, uint64 position) {
  int64 offset = operand.dense ? position : 0;
#pragma unroll 1
  for (int dim = operand.dense ? -1 : operand.rank - 1; dim >= 0; dim--) {
    if (operand.skips_repeats && operand.strides[dim] == 0) continue;
    offset += position % operand.sizes[dim] * operand.strides[dim];
    position /= operand.sizes[dim];
  }
  return operand.width == 8   ? decode(((const int64*)operand.data)[offset], operand.encoding)
         : operand.width == 4 ? decode(((const int*)operand.data)[offset], operand.encoding)
         : operand.width == 2 ? decode(((const short*)operand.data)[offset], operand.encoding)
                              : decode(((const signed char*)operand.data)[offset], operand.encoding);
}

__device__ __forceinline__ void store(const Operand& operand, int64 position, int64 value) {
  if (operand.copy_width == 8) ((int64*)operand.copy)[position] = value;
  else ((int*)operand.copy)[position] = value;
}

// Tests one value and copies it. Returns whether the scan may stop, which it may not while it makes a copy.
__device__ __forceinline__ bool visit(const Operand& operand, int64 position, int64 value, Bad& bad) {
  const bool ignored = operand.has_ignored && value == operand.ignored;
  const bool is_bad = !ignored && (value < operand.low || value > operand.high);
  if (is_bad && bad.position < 0) bad = {position, value};
  if (operand.copy) store(operand, position, is_bad ? operand.ignored : value);
  return is_bad && !operand.copy;
}

template <class Bits>
__device__ __forceinline__ void scan_dense(const Operand& operand, int64 first, int64 end, int64 step, Bad& bad) {
  constexpr int BATCH = 4;  // loads in flight at once, to hide the memory's latency
#pragma unroll 1
  for (; first < end; first += BATCH * step) {
    Bits batch[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) batch[i] = first + i * step < end ? ((const Bits*)operand.data)[first + i * step] : 0;
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      if (first + i * step < end && visit(operand, first + i * step, decode(batch[i], operand.encoding), bad)) return;
  }
}

// Returns the first value out of range among the positions first, first + step, ...
__device__ __forceinline__ Bad scan(const Operand& operand, int64 first, int64 end, int64 step) {
  Bad bad;
  if (!operand.dense) {
#pragma unroll 1
    while (first < end && !visit(operand, first, load(operand, first), bad)) first += step;
  } else if (operand.width == 8) scan_dense<int64>(operand, first, end, step, bad);
  else if (operand.width == 4) scan_dense<int>(operand, first, end, step, bad);
  else if (operand.width == 2) scan_dense<short>(operand, first, end, step, bad);
  else scan_dense<signed char>(operand, first, end, step, bad);
  return bad;
}

// Returns an offset that is out of range, is smaller than the one before it, or is the first and is not 0.
__device__ __forceinline__ Bad scan_offsets(const Operand& operand, int64 first, int64 step) {
  Bad bad;
#pragma unroll 1
  for (int64 position = first; position < operand.count; position += step) {
    const int64 value = load(operand, position);
    const bool is_bad = position ? value < 0 || value > operand.high || value < load(operand, position - 1) : value;
    if (is_bad && bad.position <= 0) bad = {position, value};  // CUDA ignores the first, so prefer any other
    if (operand.copy) store(operand, position, value);
  }
  return bad;
}

// No single replacement keeps offsets in order. So if any is bad, the last block to finish puts every id in one bag.
__device__ __forceinline__ void sanitize_offsets(const Operand& operand, Scratch* scratch, bool met_bad) {
  __threadfence();
  const uint64 share = __syncthreads_or(met_bad) ? (1ull << 32) + 1 : 1;
  bool rewrites = false;
  if (threadIdx.x == 0) {
    const uint64 tally = atomicAdd(&scratch->tally, share) + share;
    if ((unsigned)tally == gridDim.x) {
      scratch->tally = 0;
      rewrites = tally >> 32;
    }
  }
  if (!__syncthreads_or(rewrites)) return;
  __threadfence();
#pragma unroll 1
  for (int64 position = threadIdx.x; position < operand.count; position += blockDim.x)
    store(operand, position, position ? operand.high : 0);
}

__device__ __forceinline__ void report(const Arguments& arguments, const Operand& operand, Bad bad) {
  // torch may not assert on a first offset, or on a value beyond 32 bits. When results go to a ring, such values have a
  // latch of their own, so that they cannot hide one that is about to end the context.
  const bool may_pass = bad.value != (int)bad.value || (operand.test == OFFSETS && bad.position == 0);
  uint64* latch = &arguments.scratch->latches[arguments.capacity > 1 ? 2 * blockIdx.y + may_pass : 0];
  if (atomicExch(latch, arguments.launch) == arguments.launch) return;
  const uint64 sequence = atomicAdd(&arguments.scratch->sequence, 1);
  volatile Result* entry = arguments.buffer->results + sequence % arguments.capacity;
  entry->launch = 0;
  __threadfence_system();
  entry->sequence = sequence;
  entry->site = arguments.site;
  entry->position = bad.position;
  entry->value = bad.value;
#pragma unroll 1
  for (int word = 0; word < sizeof(Operand) / 8; word++) entry->operand[word] = ((const int64*)&operand)[word];
  __threadfence_system();
  entry->launch = arguments.launch;
}

// blockIdx.y chooses the operand.
extern "C" __global__ void gpuguard_check(const Arguments arguments) {
  const Operand& operand = arguments.operands[blockIdx.y];
  const int64 thread = (int64)blockIdx.x * blockDim.x + threadIdx.x, threads = (int64)gridDim.x * blockDim.x;
  if (thread == 0 && blockIdx.y == 0) arguments.buffer->latest_launch = arguments.launch;

  Bad bad;
  if (operand.test == OFFSETS) {
    bad = scan_offsets(operand, thread, threads);
    if (operand.copy) sanitize_offsets(operand, arguments.scratch, bad.position >= 0);
  } else {
    // ROWS has the range 0..0 and gives each row to one block. A row is bad if nothing in it is out of that range.
    const bool by_row = operand.test == ROWS;
    const int64 length = by_row ? operand.sizes[operand.rank - 1] : operand.count;
#pragma unroll 1
    for (int64 start = by_row ? blockIdx.x * length : 0; start < operand.count; start += gridDim.x * length) {
      const Bad first_bad = scan(operand, start + (by_row ? threadIdx.x : thread), start + length, by_row ? blockDim.x : threads);
      if (!by_row) bad = first_bad;
      else if (!__syncthreads_or(first_bad.position >= 0) && bad.position < 0) bad.position = start;
    }
  }
  if (bad.position >= 0) report(arguments, operand, bad);
}
