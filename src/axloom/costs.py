"""The tuning constants and prices that steer the compiler's choices.

None of them decides what is legal: another value gives the same answers within the numerics
contract, at another speed. Limits that correctness rests on stay beside the code that needs them.

Each entry gives its unit, and ends by saying where its value comes from:

    Estimate.   Nobody recorded a measurement. The value was reasoned out, or tuned by hand.
    Measured:   What was observed, as the commit that set the value or the manual records it.

Nothing here was tuned on more than two cores, or on a GPU.

An *instruction* is one vector instruction, as `ir/work.py` counts them. *Work* is in
element-instructions: the points of a loop nest, times the instructions at each.
"""

# ---- Work and threads ----------------------------------------------------------------------------

PARALLEL_WORK = 100_000
"""Work below which sharing a loop nest among running threads costs more than it saves. Estimate."""
WAKING_WORK = 400_000
"""Work of a whole native call, below which it stays on the calling thread. Measured: on two Zen 5
cores, a second thread costs 2 to 5 us if it spins and 20 us if it sleeps, and repays that from
about 10 us of work."""
WAKING_L2_SHARE = 0.6
"""Share of one L2 cache that a call's tensors must take for less work to be shared. Measured:
on two Zen 5 cores that spin, sharing a float64 sum or dot product is 0.9x to 1.0x as fast at half
of the cache, 1.1x to 1.5x at two thirds, and 2x at 1.3 times the cache."""
SERIAL_SHARE = 16
"""One thread may delay the others by one part in this many of their time. Estimate."""
GATHER_INSTRUCTIONS = 12
"""Instructions for a read whose index is itself read from memory. Estimate."""


def serial_allowance(parallel_work: int, threads: int) -> int:
    """The work that one thread may add to that of all, without delaying them much."""
    return max(parallel_work // (SERIAL_SHARE * threads), PARALLEL_WORK)


# ---- Operations ----------------------------------------------------------------------------------

MOST_CONCATENATED_PARTS = 360
"""Tensors that one loop nest may concatenate, within a kernel's limit on operands. More are joined
in groups, in memory. Estimate."""
MOST_IMAGE_GROWTH = 1.5
"""The most pixels that a transposed convolution may make of each, for it to be computed as a plain
one. That visits every tap at every pixel, even those in the padding. Estimate."""
MOST_PHASES, FEWEST_PHASE_PIXELS = 8, 16
"""The most convolutions that a strided transposed one becomes, and the fewest pixels for each of
its channels that repay packing their weights apart. Estimate."""
LARGEST_UNROLLED_POWER = 8
"""The largest whole exponent for which NumPy's `power` becomes multiplications. Estimate."""
MOST_GATHERED_WINDOWS = 9
"""Windows over one pixel up to which the gradient of max pooling gathers, if channels are last.
Estimate."""
FEWEST_SCANNED_COLUMNS = 8
"""Columns from which a scan takes its vectors across them, and not along itself. Estimate."""
FEWEST_SEPARATED_TAPS = 100
"""Taps from which a window is pooled an axis at a time. Estimate."""
COMPARED_ROWS, COMPARED_ELEMENTS = 32, 8192
"""Rows that `pdist` compares with one row at a time. Wide rows are taken all at once if they have
this few elements in all. Estimate."""
MOST_GATHERED_BYTE_TAPS = 8
"""Taps along a row of an 8-bit image, beyond which resizing transposes it. Measured: on a Zen 5,
12 taps are twice as fast transposed, and 6 are not."""
MOST_STORED_SCORE_BYTES = 128 << 20
"""Bytes of attention scores from which the backward pass computes them twice rather than storing
them. Estimate."""
FEWEST_QUERIES_TO_SKIP = 128
"""Queries from which causal attention's backward pass is arranged to skip masked tiles. With fewer,
few tiles are masked entirely. Estimate."""


# ---- Simplification ------------------------------------------------------------------------------

LARGEST_VIEW = 48
"""The most atoms in the indices of a view that is folded into its readers. A chain of reshapes and
transposes can double their number at each step. Estimate."""
NARROWED_SHARE = 4
"""An axis is computed only where it is read, if that is at most one part in this many. Estimate."""
KEYS_PER_CHUNK, MOST_CHUNKED_QUERIES = 256, 16
"""Keys in one task of attention for a few queries, and the most queries that share them. Measured:
on two Zen 5 cores, 128 to 1,024 keys are within 7% of each other."""
FOLDED_BYTES = 256 << 10
"""A folded constant of more bytes is kept only if it is no larger than its inputs. Estimate."""
IMAGE_TRANSPOSE_CYCLES, IMAGE_COPY_CYCLES, IMAGE_GATHER_CYCLES = 0.5, 0.25, 2.5
"""Cycles to transpose, to copy, and to gather one element of an image. Estimate."""
SHORT_IMAGE_ROW = 40
"""Pixels up to which a row is transposed before it is padded. Measured: on a Zen 5, four times as
fast with 7 or 32 pixels, and no faster with 56."""
FEWEST_CHANNELS_LAST = 8
"""Channels from which a forward pass saves an image with its channels last. Estimate."""
WEIGHT_STREAM_CYCLES = 1.0
"""Cycles for a core to read a float32 weight from memory. Measured: 31 GB/s on two Zen 5 cores."""
WINOGRAD_BLOCK_CYCLES = 100
"""Cycles to pad and transform a vector of channels of one block, in or out. Measured: 130 with 32
channels and 70 with 64, on a Zen 5."""
WINOGRAD_FILTER_CYCLES = 29
"""Cycles to read, transpose and transform a 3x3 filter in a call. Measured: 19 on a Zen 5 with 256
channels in cache, and 9 more to read them from memory."""
WINOGRAD_MARGIN = 1.1
"""The least speed-up for which Winograd's algorithm is worth its memory. Estimate."""


# ---- The `precision` option ----------------------------------------------------------------------

FEWEST_ROUNDED_OUTPUTS = 32
"""Results that must use each element of a layer's data, to repay rounding it. Estimate."""
FEWEST_INTEGER_CHANNELS = 16
"""Input channels from which a layer gets int8. Fewer hold raw data, such as colours. Estimate."""
SMALLEST_ROUNDED_TABLE = 1 << 20
"""Bytes from which an exported file holds a table of embeddings in bfloat16. Estimate."""
SMALLEST_INT8_TABLE = 8 << 20, 128
"""The bytes and the width from which it holds one in int8, under int8 or int4. Estimate."""
FEWEST_CENTRED_OUTPUTS = 4096
"""Outputs from which a last layer is taken to score a vocabulary, and is centred. Measured: that
brings the KL divergence due to GPT-2's from 0.027 to 0.002."""
PADDED_CHANNEL_SHARE = 8
"""Filling the last block of a rotation may add one part in this many to the work. Estimate."""
SIGN_SEARCH_DEPTH = 6
"""Levels of an expression that are searched for a proof that it is not negative. Estimate."""
LONGEST_REPEAT = 16
"""The most lanes that one loaded element may be shuffled into: an AVX-512 vector of float32."""
LONGEST_SHUFFLE = 128
"""Elements of the longest axis that is permuted within registers, rather than split. Estimate."""


# ---- Fusion --------------------------------------------------------------------------------------

VIA_CACHE, VIA_ANOTHER_CORE, VIA_MEMORY, VIA_GPU_MEMORY = 2, 12, 30, 80
"""Instructions that storing an element there and loading it again is worth. Estimate."""
VIA_CHUNK = 10
"""The same for a chunk of rows that a column reduction reads. Measured: on a Zen 5, a layer norm's
gradient is 1.7 times as fast if it standardises its input three times."""
VIA_TILE, VIA_PADDED_TILE = 16, 30
"""The same for a stencil's tile. High, as unrolled rows share what they recompute. Estimate."""
VIA_STREAMED_TILE = 24
"""The same beside streams that outgrow the L2 caches, whose stores delay the tile's. Measured: on a
Zen 5, a 3x3 blur of 12 MB is 1.3 to 1.9 times as fast with no tile, and one of 1 MB is not."""
CHEAP_BODY = 8
"""Instructions of a map that costs no more than loading its result. Estimate."""
LARGEST_SUNK_BODY = 96
"""The most subexpressions in a map that is substituted. It bounds compile time. Estimate."""
HUGE_BYTES = 32 << 20
"""Bytes from which a map's memory matters more than the time to recompute it. Estimate."""
CACHED_REUSE = 4
"""A tensor whose elements are each read this many times is taken to stay in cache. Estimate."""
REPACKED_SIDE = 256
"""Rows of one factor for which a contraction packs the other factor once. Estimate."""
THIN_SIDE = 256
"""The most columns or terms of a contraction that is fused by tiles of rows. Estimate."""
FEWEST_DEEP_COLUMNS = 32
"""Columns from which a deep contraction is faster apart from the reduction after it. Measured: by a
third, for 49 columns of 512 terms."""
MOST_MIXED_MEMBERS = 16
"""The largest batch of contractions whose epilogue may combine its members. Estimate."""
MIXED_RESULT_RATIO = 2
"""Such an epilogue is fused if the products are this many times as large as half the L2 cache, and
as a factor, which each task reads again. Measured: Winograd's 3x3 layers on a Zen 5."""
WIDE_WINDOW = 25
"""Taps from which overlapping windows repay a dense, padded copy of their image. Estimate."""
TILE_ROWS_PER_HALO_ROW = 16
"""Rows of a stencil's tile for each row of its halo. Longer tiles save little. Estimate."""
STRIP_BYTES = 256
"""Bytes of the narrowest strip of columns that is worth reading by itself. Estimate."""
FEWEST_SLIVERS = 1024
"""Short runs of terms from which they are summed side by side, in chunks. Estimate."""
CORES_PER_CHANNEL = 2
"""Cores for each channel up to which a batch norm keeps its channels whole, in one kernel. Half of
a large machine's cores can saturate its memory. Estimate."""
SCATTER_COPY_RATIO = 4
"""A scatter's base that is this many times its updates is copied apart. Estimate."""
OWNED_ROWS, OWNED_ROW_BYTES = 16, 512
"""Adjacent rows of a scatter's result that belong to one thread, and the shortest such row.
Measured: on a Zen 5, rows of 256 bytes are faster in strips of columns, and rows of 1,152 not."""
OWNED_ELEMENTS, MOST_ELEMENT_OWNERS = 1 << 15, 4
"""Adjacent elements of one thread in a scatter of single elements, and its most threads, each of
which reads every index. Estimate."""
FEWEST_CHUNK_TERMS = 32
"""Terms in a chunk of a reduction. A shorter one writes nearly as much as it reads. Estimate."""
CHUNKED_DEPTH = 16
"""A contraction this many times deeper than it is wide is summed in chunks. Estimate."""
PARTIALS_RATIO = 8
"""A nest that reads this many times what it writes is taken to combine partial sums. Estimate."""
BARRIER_WORTH_CACHES = 128
"""Nests that read this many times the L2 cache gain nothing from sharing a launch. Estimate."""
MOST_PLACES_TRIED = 64
"""Places in a whole that are tried for each of its parts. It bounds compile time. Estimate."""
GPU_LOAD_SHADOW, GPU_WORK_PER_ELEMENT = 32, 16
"""Instructions that a thread issues during a load, and a block per element streamed. Estimate."""
GPU_FEWEST_CHUNK_ROWS, GPU_BLOCKS_PER_CORE = 8, 8
"""The fewest rows in a chunk of a column reduction, and the blocks to aim for. Estimate."""
CYCLE_SEARCH, SIBLINGS_TRIED, LAUNCHES_TRIED, MOST_FACTORED_LOOPS = 256, 8, 4, 12
"""Limits that keep fusion's time linear: patterns searched for a cycle from each end, earlier
siblings and launches tried for a pattern, and loops of a node whose axes are split. Estimate."""


# ---- Contractions on a CPU -----------------------------------------------------------------------
# `compiler/contraction/plan.py` defines packed, broadcast, rows, columns, panel and tile.

SMALLEST_TILED = 4, 8, 2
"""The least shorter side, longer side and number of terms that get a tile. Estimate."""
SMALLEST_THIN_TILED = 2, 256, 64
"""The same, where vectors load straight from the longer side. Estimate."""
LARGEST_DECODING = 40
"""Subexpressions of a factor that still counts as stored, and is packed as it is. Estimate."""
MOST_REPEATED_DECODING = 3
"""Instructions to load and decode a panel's vector that each tile of rows may repeat. Estimate."""
MOST_DECODED_TILES, DECODING_REGISTERS = 2, 8
"""Tiles of rows that may each repeat a longer decoding, and the registers that it takes. Measured:
on a Zen 5, decoding int4 once is as fast for 20 rows, and 10% faster for 64."""
FEWEST_GROUPED_TERMS, MOST_UNGROUPED_PRODUCTS = 16, 4096
"""The shortest sum that gets a dot-product instruction, and the most products in all that get none.
The second is eager PyTorch's limit."""
LEAST_WORD_TERMS = 1.3
"""Terms that a word must hold on average, for its instruction to repay the packing. Estimate."""
INTEGER_BLOCK_BYTES = 4096
"""The terms of an integer sum that a tile takes at once, times the bytes of a lane. Estimate."""
SYMBOLIC_SIDE = 64
"""The fewest rows or columns that a side of symbolic length is planned for. Estimate."""
MOST_TILE_ROWS = 8
"""Rows a power of two apart share one set of the L1 cache, which may have only 8 ways. Estimate."""
TILE_LOAD_SLOTS = 1.5
"""The time of one load in a tile, in multiply-adds. Estimate."""
CONTRACTION_TASKS_PER_CORE = 4
"""Tasks for each core, so that uneven progress can be balanced. Estimate."""
MOST_PACKED_COLUMNS = 256
"""Columns in one block of panels. Where the rows are packed too, twice as many. Estimate."""
BLOCK_ROWS = 48
"""Rows that pass over a block of panels in one task. Estimate."""
FEWEST_MIXED_ROWS = 24
"""The fewest rows of a task that keeps its block of every member of a batch. Estimate."""
SHORTEST_NARROW_RUN = 32
"""Adjacent columns of a narrow dtype that get panels of their own. Estimate."""
UNMERGED_ROWS = 1024
"""A loop over this many rows wastes little in its last tile, so is not merged. Estimate."""
GATHERED_EPILOGUE_SHARE = 32
"""An epilogue's operand this many times smaller than the result may be gathered. Estimate."""
FAR_PITCH = 512
"""Bytes between terms, from which their cache lines crowd into a few sets. Estimate."""
FEWEST_COLUMNS_TO_PACK_ROWS = 96
"""Columns from which packing the broadcast factor too is repaid. Estimate."""
BOTH_PACKED_TERMS, BOTH_PACKED_ROWS = 128, 192
"""Terms in one block, and rows in one task, where both factors are packed. Estimate."""
MOST_STREAMED_ROWS = 512
"""Rows up to which the larger factor is streamed a panel at a time. Estimate."""
RESIDENT_PANELS_L2 = 0.5
"""Frozen panels that fill at most this much of the L2 cache stay there while more rows pass.
Measured: on ResNet-50's first stages."""
STREAMED_VECTORS_PER_CORE = 8
"""Vectors of columns that each core needs for streaming to keep it busy. Estimate."""
NARROW_PANEL_ROWS = 64
"""With fewer rows, a streamed panel is at most two vectors wide. Estimate."""
NARROW_FROZEN_ROWS = 48
"""The same for a frozen panel. Measured: on a Zen 5, 8% to 12% faster with 32 rows, and no
faster with 49."""
FEWEST_SHARED_WEIGHTS = 256 * 256 + 1
"""Elements from which a weight has the same panels for any number of rows, even one. Estimate."""
SHARED_PANEL_VECTORS = 2
"""The width of those panels. Measured: on a Zen 5, 4 is no faster with 256 rows, and 5% to 8%
slower with 64."""
ONE_ROW_INSTRUCTIONS = 4
"""Instructions that a product is worth where its weight is used only once. Estimate."""
ONE_ROW_SUMS = 4
"""Partial sums that a single row keeps for each column, to hide their latency. Estimate."""
PANEL_PREFETCH_BYTES = 4096
"""How far ahead a single row fetches its panels. Measured: two Zen 5 cores read 45 GB/s with no
prefetch, 48 at 1 KiB, and 53 to 56 from 4 KiB on."""
MOST_NEAR_TILES = 2
"""Tiles of rows up to which panels are fetched into the L1 cache. Measured: for one row in int4,
5% to 10% faster than into the L2 cache, on a Zen 5."""
STREAMED_ROWS_L2_SHARE = 3
"""The rows of one streamed task fill one part in this many of the L2 cache. Estimate."""
STREAMED_BLOCK_ROWS = 144, 288
"""The bounds on those rows. With fewer, reading the panels again costs more. Estimate."""
FEWEST_OWN_ROWS = 48
"""Rows for each core from which every core reads all of a frozen weight, and so none reads rows
that another has written. Measured: 1.03x for BERT and ResNet-50 in int8, on two Zen 5 cores."""
STREAMED_BLOCK_SLACK = 0.4
"""A last block of rows up to this fraction of a whole one is spread over the others. Estimate."""
EVEN_BLOCK_SLACK, EVEN_BLOCK_RANGE = 1.125, 4
"""Equal blocks of terms may be this much longer than planned, or 4 times shorter. Estimate."""
MOST_ROWS_IN_PLACE = 16
"""Rows up to which a band is read in place, since they would not repay packing it. Estimate."""
BAND_BYTES, BAND_IN_PLACE_BYTES = 1024, 4096
"""The width of a band: a run this long is read at the speed of memory. Estimate."""
BAND_TERMS, BAND_IN_PLACE_TERMS = 64, 16
"""Terms in one block of a band. Each is a separate stream from memory. Estimate."""
L1_WAY_BYTES = 4096
"""Addresses this far apart fall in the same set of the L1 cache. Typical of x86, not measured."""
MOST_TILE_PREFETCHES = 3
"""Prefetches for one term. More would take the load slots that the factors need. Estimate."""
EPILOGUE_PREFETCH_TERMS = 32, 128
"""The depths at which a tile prefetches for its epilogue. Measured: with a residual, 13% faster at
64 terms, and 6% slower at 256."""
MOST_EPILOGUE_PREFETCHES = 2
"""Tensors that it prefetches: a result and a residual. Estimate."""
MEMORY_BOUND_ROWS = 96
"""Rows up to which moving a block of columns is so slow that the next is prefetched. Estimate."""
BAND_PREFETCH_LINES = 4
"""Cache lines to prefetch ahead in a band that is read in place. Estimate."""

PACK_CYCLES, PACK_TRANSPOSED_CYCLES, PACK_GATHERED_CYCLES = 0.15, 0.4, 2.0
"""Cycles to copy an element whose columns, only whose terms, or neither are adjacent. Estimate."""
SHORTEST_TRANSPOSED_RUN = 8
"""Adjacent terms from which packing transposes them rather than gathers. Estimate."""
PACK_FROM_MEMORY_CYCLES = 0.5
"""Further cycles an element, if the packed factor outgrows the L2 cache. Estimate."""
STREAMED_PACKING_LANES = 6
"""Streaming scales the price of packing by this over the lanes, as no load waits. Estimate."""
STAGE_CYCLES, STAGE_STRIDED_CYCLES, STAGE_PADDED_CYCLES = 0.2, 0.6, 3
"""Cycles to store an element of a broadcast factor that is computed. Estimate."""
STRIDED_ROWS_SLOWDOWN = 0.1
"""The fraction by which multiplying slows if the broadcast terms are not adjacent. Estimate."""
MOST_PRIVATE_COPIES = 2
"""Threads that may each pack the same panel before it is shared instead. Estimate."""
BARRIER_LEVEL_CYCLES = 500
"""Cycles that a barrier takes for each doubling of the threads. Estimate."""
FAR_ROWS_CYCLES = 0.3
"""Cycles to copy, or miss the cache for, a broadcast element whose terms are far. Estimate."""


# ---- Other loop nests on a CPU -------------------------------------------------------------------

TASK_WORK = 50_000
"""Work in one task, beside which claiming the task is negligible. Estimate."""
STREAMING_TASKS_PER_CORE = 8
"""The fewest tasks for each core. Estimate."""
GATHER_LANE_INSTRUCTIONS, SCATTER_LANE_INSTRUCTIONS = 2, 3
"""Instructions for each lane of a strided load, and of a strided store. Estimate."""
ALTERNATE_LOAD_INSTRUCTIONS = 3
"""Instructions to load a vector with a stride of 2. Estimate."""
MASKED_STORE_INSTRUCTIONS = 8
"""Instructions for the partial vector at the end of a row. Estimate."""
LANE_FOLD_INSTRUCTIONS = 8
"""The latency, in instructions, of each halving when a vector's lanes are reduced. Estimate."""
SCAN_STEP_INSTRUCTIONS = 2
"""Instructions for each doubling when a vector's lanes are scanned: a shuffle and a fold."""
LATENCY_BOUND_INSTRUCTIONS, SPILLING_INSTRUCTIONS = 20, 200
"""Body sizes from which a vector loop is four registers wide, and then only one. Estimate."""
LIBRARY_COPY_BYTES = 8192
"""Bytes from which the C library copies a run. Measured: on a Zen 5, 400 KB in runs of 16 KiB take
4.0 to 4.5 us, and a loop of vectors 4.0 to 6.4 us, depending on where the pages lie."""
ARG_EXTREME_REGISTER_SHARE = 8
"""The best values so far of an `argmax` take one part in this many of the registers. Estimate."""
FEWEST_WIDE_FOLD_STEPS = 8
"""Vectors in a row from which further accumulators repay combining them. Estimate."""
UNROLLED_INSTRUCTIONS = 48
"""The largest body to make by unrolling terms, or to unroll for several windows. Estimate."""
SHORTEST_CHAIN = 8
"""The shortest inner loop that a split of a long float32 sum may leave. Estimate."""
TRANSPOSE_ROWS = 16
"""Rows that are transposed together: one cache line of float32. Estimate."""
MOST_STREAMS = 16
"""Parts from which a stack copies each whole in turn. Measured: 1.2 to 1.5 times as fast on a Zen
5, with 40 to 128 parts."""
MOST_INTERLEAVED = 12
"""Vectors that are interleaved for a store. The shuffles grow with its square. Estimate."""
SPECIALISED_WORK = 4 * PARALLEL_WORK
"""Work from which a nest gets a second version for the length of a short axis. Estimate."""
UNSTAGED_STRIDE = 4
"""The largest stride at which each column is shuffled out of memory anew, and not transposed into
a temporary. Measured: 1.1 to 1.15 times as fast for three colours, on a Zen 5."""
FEWEST_STREAMED_ROWS = 32
"""Rows from which a column reduction reads whole rows, and reduces them in groups. Estimate."""
FOLDED_ROWS = 8
"""Rows in each such group, which is reduced in registers. Estimate."""
STRIP_L1_SHARE, TABLE_L1_SHARE, RESIDENT_L2_SHARE = 8, 4, 4
"""One part in this many of a cache may hold a strip of accumulators, an expanded table, and other
data that must outlast the streams around it. Estimate."""
FEWEST_STRIP_VECTORS = 4
"""The narrowest strip of columns, in vectors, however many rows it has. Estimate."""
LONG_ROW = 64
"""Elements from which the passes over a chunk finish one row before the next. Estimate."""
NORMALISED_ROWS, FEWEST_NORMALISED_BLOCKS = 16, 4
"""Short rows that are normalised as one block, and the fewest such blocks. Estimate."""
NORMALISED_ROW_BYTES = 256
"""With longer rows, a block leaves the memory system idle for longer than it saves. Estimate."""
SHORT_ROWS_INSTRUCTIONS, SHORT_ROWS_PERIODS = 400, 8
"""For vectors to span rows: the largest unrolled body, and its fewest iterations. Estimate."""
NARROW_GROUP_VECTORS = 4
"""A group of fewer whole vectors wastes too many lanes in its partial one. Estimate."""
GATHERED_TABLE_BYTES, GATHERED_TABLE_USES = 128 << 10, 16
"""The largest table that each thread gathers once, and its fewest uses. Estimate."""
MOST_WINDOW_TAPS = 11
"""The longest side of a window whose taps are unrolled. Estimate."""
MOST_WINDOWS, SYMBOLIC_WINDOWS = 7, 4
"""Windows that are reduced at once, along a fixed and along a symbolic length. Estimate."""
WINDOW_REGISTER_SHARE = 16
"""One window's accumulator takes one part in this many of the registers. Estimate."""
STENCIL_ROWS = 4
"""Rows of a stencil that are computed together, to share their loads. Estimate."""
OVERLAPPED_INSTRUCTIONS, STENCIL_INSTRUCTIONS = 100, 200
"""The largest row to unroll for a lone stencil, and the largest unrolled sliding body. Estimate."""
SLIDING_ROW_BYTES = 1024
"""For a shorter row, computing the rows' addresses costs more than sliding saves. Estimate."""
MINOR_STAGE_SHARE = 4
"""A gather with this many times less work than another stage does not shape the loops. Estimate."""
RAGGED_REGISTER_SHARE = 2
"""A ragged reduction's accumulators take one part in this many of the registers. Estimate."""
FEWEST_GATHERED_CHANNELS = 8
"""Adjacent elements at one looked-up position, from which they make vectors. Estimate."""
GATHERED_ROWS, GATHERED_PIXELS = 16, 64
"""Rows that share a vector of looked-up positions, and pixels in a tile of channels. Estimate."""
UNROLLED_GATHERS, UNROLLED_SCATTERS = 8, 4
"""The most taps to unroll in a looked-up window, and along one side of a scatter's. Estimate."""
WINDOW_L1_ROWS = 6
"""If the L1 cache holds this many rows, a window slides by one at a time, and so stays there.
Measured: 1.25 to 1.5 times as fast as by four, for a 3x3 blur on a Zen 5."""
COMPUTE_BOUND_INSTRUCTIONS = 12
"""A pass with this many instructions for a vector leaves the memory system idle. Estimate."""
PREFETCH_BYTES, REREAD_PREFETCH_BYTES = 2048, 8192
"""The prefetch distance, and that in a row which an outer loop reads again. Estimate."""
SIDE_BY_SIDE_REGISTER_SHARE = 0.75
"""The share of the registers for the sums of queries that read the same values. Estimate."""
PREFETCHED_KEY_BYTES = 4096
"""How far ahead attention for a few queries fetches its keys and values. Estimate."""
FOLLOWED_RUN_BYTES = 1024
"""A longer strip or looked-up row is left to the hardware's prefetcher. Measured: from a Zen 5's L3
cache, column sums are then 1.2 to 1.5 times as fast, and bags of embeddings 1.1 to 2 times."""
SPARSEST_PREFETCHED_GATHER = 4
"""Elements of a row for each one that is gathered, up to which all are prefetched. Estimate."""
PREFETCHED_ROW_BYTES, PREFETCHED_ROWS = 6144, (4, 24)
"""How far ahead a bag of embeddings fetches its rows, and the bounds on that in rows. Measured: on
a Zen 5, rows of 256 bytes are 2% faster at 24 than at 16."""
PREFETCHED_UPDATES = 32
"""How many updates ahead a scatter of single elements fetches its target. Estimate."""


# ---- Sorting -------------------------------------------------------------------------------------

SORT_INSTRUCTIONS = 60
"""Instructions for each key of a sort, as in a row of a few hundred. Estimate."""
SORT_REGISTER_SHARE = 2
"""A block of keys fills one part in this many of the registers. Estimate."""
GROUPS_PER_WANTED_KEY = 2
"""A selection deals a row into this many groups for each key that is wanted. In random data, 1.4
keys for each then pass its bound."""
FEWEST_KEYS_PER_GROUP, KEYS_PER_GROUP, MOST_KEYS_PER_GROUP = 3, 16, 128
"""Keys in a group: from which selecting pays, that blocks are planned for, and beyond which there
are more groups. Estimate."""
EXPERT_ROWS = 16, 64
"""The least and greatest height of a tile of one expert's rows. Estimate."""
LONGEST_COMPARED_ROW = 64
"""Entries up to which a search compares with all of them, rather than gathers a few. Estimate."""
SHORTEST_SORTED_CHUNK = 8192
"""Keys in the shortest chunk of a row that a thread sorts by itself. Estimate."""
SORTED_COPY_STAGES = 12
"""Stages of a network that passing a key from one sort to another is worth. Estimate."""
LONGEST_LONE_JITTED_ROW = 2048
"""Elements beyond which NumPy sorts a single row faster. Measured: with AVX-512, axloom is
at 0.6x to 1.0x NumPy from 10,000 to 300,000 elements."""


# ---- Inlining and loop passes --------------------------------------------------------------------

VERSIONED_INSTRUCTIONS = 256
"""Instructions in the largest tile that gets a second version for the interior of an array. In a
larger one the masks matter little, and a copy is slow to compile. Estimate."""
PIECES_GROWTH, LONG_ROW_VECTORS = 2, 8
"""The factor by which separating a row's pieces may lengthen its code, and the vectors in a row
from which it may add `VERSIONED_INSTRUCTIONS` too. Estimate."""
INTERIOR_SHARE_OF_ONE_TEST = 0.7
"""The share of tiles in which a condition must have one outcome to be assumed. Estimate."""
INTERIOR_SHARE = 0.4
"""The share of tiles that the interior version must serve, to be worth its code. Estimate."""
REPEATED_WORK_SHARE = 8
"""Inlining may repeat a stage's work by up to one part in this many of its consumers'. Estimate."""
FLOAT32_CHAIN_IN_SCHEDULES = 8192
"""Terms that a float32 accumulator of a user's schedule may take before it is kept in float64,
which bounds its rounding error. Estimate."""
GRADIENT_WASTE = 4
"""A loop kernel's gradient is a reduction, unless that visits this many times more points than a
scatter would. Estimate."""


# ---- Code generation for a CPU -------------------------------------------------------------------

STACK_TEMPORARY_BYTES = 2048
"""The largest temporary that goes on the stack: one AVX-512 register file. Estimate."""
MOST_NESTED_ROWS = 16
"""Rows of a partial tile up to which each lies in the branch of the one before. Estimate."""
STACK_FRAME_BYTES = 64 << 10
"""All of a kernel's temporaries on the stack, since a thread's stack may be small. Estimate."""
SHUFFLED_STRIDE = 8
"""The largest stride, in elements, at which whole loads and shuffles beat a gather. Estimate."""
MASKED_STORE_VECTOR_BYTES = 64
"""The vector width from which a CPU's masked stores beat storing lane by lane. Estimate."""


# ---- GPUs ----------------------------------------------------------------------------------------

GPU_LANES = 8
"""The most elements that a thread moves in one access. Estimate."""
GPU_TRANSPOSE_LANES = 4
"""The same in a transposed tile. Estimate."""
GPU_TILE_SIDE = 12
"""Elements along the shortest axis that is worth a transposed tile. Along a shorter one, the cache
serves strided accesses as well. Estimate."""
GPU_MINOR_ACCESS = 8
"""An access that moves this many times fewer bytes than the largest is ignored. Estimate."""
GPU_STENCIL_ROWS = 4
"""Rows of a stencil that one thread computes, loading their common inputs once. Estimate."""
GPU_UNROLLED_POINTS = 64
"""Loops with at most this many points in all are not merged, so that they can unroll. Estimate."""
GPU_HELD_ELEMENTS = 32
"""Elements of one tensor that a thread keeps in registers between stages. Estimate."""
GPU_ROW_ELEMENTS = 16
"""Elements of a long row for each thread: enough loads in flight, in few registers. Estimate."""
GPU_SHORT_ROW_BYTES = 64
"""One thread reads a row of up to this many bytes, since its first load caches it all. Estimate."""
GPU_SEGMENT_BYTES = 128
"""Bytes in one transaction of global memory. Estimate."""
GPU_FEWEST_TERMS = 4
"""The fewest terms of a strided reduction that are worth a thread. Estimate."""
GPU_BYTES_IN_FLIGHT = 16
"""Bytes that each thread of a pointwise kernel should be loading at once. Estimate."""
GPU_UNROLLED = 256
"""Instructions up to which a loop is unrolled whole. Estimate."""
GPU_UNROLLED_FOR_REGISTERS = 4096
"""The same, where that lets a thread's private array lie in registers. Estimate."""
GPU_PARTIAL_UNROLL = 4
"""Copies of the body in a partly unrolled loop, so that their loads overlap. Estimate."""
GPU_PRIVATE_BYTES = 1024
"""Bytes in a thread's largest private array. The driver sets aside a stack for every thread that
could run. Estimate."""


# ---- Sharding ------------------------------------------------------------------------------------

MOST_SEGMENTS = 8
"""The most parts of a split axis that are each cut on their own. Fused weights have two to six, and
each part adds a branch to a reshard. Estimate."""

COLLECTIVE_LATENCY_BYTES = 4096
"""Bytes charged for each collective on top of its data, so that of two routes with about the same
traffic, the one with fewer collectives wins. Estimate."""
SECONDS_PER_WORK = 2.5e-11
"""Seconds for an element-instruction, or a contraction's multiply-add, on one device. Measured:
this and the next two were fitted to benchmarks/predicted_order.py, with a Zen 5 core a rank."""
SECONDS_PER_TOUCHED_BYTE = 5e-11
"""Seconds for a device to read or write a byte of its memory. Measured: as above."""
SECONDS_PER_SENT_BYTE = 1.6e-10
"""Seconds for each byte that a device sends. Measured: as above, so through shared memory."""
SECONDS_PER_COLLECTIVE = 5e-5
"""Seconds for a collective between two devices, besides its bytes. Estimate."""
REPEATED_BYTE_SHARE = 1 / 256
"""Under sequence parallelism, the sent bytes that a touched byte is worth: enough to cut a norm for
the price of summing its weight's gradient, and too little to move a layer. Estimate."""
TWIN_CONTEXT = 40
"""Nodes before and after two nodes that must match for them to share a decision. This tells apart
the like parts of one transformer layer. Estimate."""
FEW_DECISIONS = 500
"""Decisions up to which the search lets odd and even layers differ. Estimate."""
MOST_CANDIDATES = 12
"""Divisions of one node along one mesh dim that the search weighs. A matmul has five. Estimate."""
LARGEST_SEARCH_TABLE = 1 << 17
"""Entries of a table in the search's solver, beyond which it approximates. Estimate."""
SEARCH_ROUNDS = 3
"""Times at most that the search goes through the mesh dims. Estimate."""
EXACT_DECISIONS = 48
"""Decisions up to which the search ends with branch and bound. Estimate."""
SEARCH_DETOURS = 20_000
"""Steps after which branch and bound keeps the best plan so far. Estimate."""
HIGHEST_RENT = 10_000
"""How far a plan's memory outweighs its time, in the search for the least memory. Estimate."""
PEAKS_TRIED = 3
"""Moments of a call at which the search for the least memory tries to lower it. Estimate."""
RENTS_TRIED = 6
"""Prices of memory that the search tries, between the fastest plan and the smallest. Estimate."""
LIGHT_INPUT_SHARE = 1 / 256
"""An input below this part of the largest one's size is not cut just to save memory, unless nothing
else fits. Estimate."""
NEAR_SLOWDOWN = 0.1
"""The part of its time that a plan may lose without the search, and still be shown. Estimate."""
NEGLIGIBLE_SLOWDOWN = 0.001
"""The part of its time that a large plan may lose to one that does not fit. Estimate."""
BUCKET_BYTES = 4 << 20
"""Bytes of gradients, or of gathered weights, that travel as one collective. Two buckets are in
flight at once, and gathered weights should still be in cache when they are read. Estimate."""
LONE_MESSAGE_BYTES = 256 << 10
"""Bytes from which a message's latency matters less than a copy of it would. Estimate."""
SMALLEST_CUT_VECTOR_BYTES = 256 << 10
"""Bytes under which FSDP leaves a vector whole, such as a bias. Estimate."""
SHARED_SLOT_BYTES = 1 << 20
"""Bytes that a process hands over through shared memory at a time. Estimate."""
SHARED_SUM_BYTES = 64 << 10
"""Bytes from which three or more processes divide the sum of an all-reduce. Estimate."""
SPIN_SECONDS = 0.002
"""Seconds for which a process polls for another before it sleeps. Estimate."""
STEADY_CALLS = 8
"""Calls after which a length that has never changed is taken to be fixed. Estimate."""
SYMBOLIC_TRAFFIC = 1.25
"""A plan for symbolic sizes may send this many times the bytes of one for fixed sizes. Estimate."""


# ---- The runtime ---------------------------------------------------------------------------------

REPLAN_GROWTH = 16
"""A call with over this many times the work that was planned for gets a new plan. Estimate."""
REPLAN_WORK = 20 * PARALLEL_WORK
"""Work below which a call is never worth a new plan. Estimate."""
REBOUND_SHARE, REBOUND_WORK = 4, PARALLEL_WORK // 8
"""Threads are dealt again once a nest's work has changed by one part in this many, and this much
more. Estimate."""
SPARE_BYTES = 1024, 16 << 10
"""Where sizes change, an intermediate gets twice its bytes, within these bounds on the addition.
Estimate."""
SIZES_BOUND_AHEAD = 48
"""Calls that are checked and bound at once, where a size grows by one. Measured: on a Zen 5, doing
so before each token of a language model takes 0.4 ms."""
SMALLEST_AWAITED_WEIGHT, AWAITED_L2_SHARE = 32 << 10, 4
"""Bytes from which a thread fetches the next packed weight while it waits at a barrier, and the
part of its L2 cache that it may fill so. Measured: a token of SmolLM2 in int4 is 2.5% quicker."""
COLD_CALLS = 16
"""Calls of a jitted function before its guards and launches go to native code. That takes
milliseconds, which a function that is called only a few times should not pay. Estimate."""
BYTES_WORTH_FREEING = 16 << 20
"""Bytes of dead inputs for which a backward pass returns to Python, to free them. Reading that
many takes far longer than the return. Estimate."""
PACKED_TOGETHER_BYTES = 16 << 20
"""A loaded model drops the file's copies each time that it has packed this much. Packing that
takes far longer than starting it. Estimate."""
FEWEST_REPEATS, FEWEST_REPEATED_OPERATIONS = 3, 32
"""Layers for which one is compiled, and the operations in each. Anything shorter is likely to be a
part of a layer, such as a projection, that should fuse with its neighbours. Estimate."""
MOST_CALLS_TRIED = 1 << 16
"""Combinations of the sizes stated at loading that are each checked against the plans. This many
take about a tenth of a second."""
MOST_STATED_PLANS, MOST_UNASKED_PLANS = 64, 3
"""Plans of one graph that are compiled ahead: for stated sizes, and for a conversation. Any usual
model needs a few, and one."""

# Generation.

USUAL_GENERATION_SIZES = {"batch": 8, "length": 128, "total": 512, "source": 128}
"""Tokens and rows that a step is planned for: a short reply to a chat of a few turns."""
PROMPT_CHUNK_TOKENS = 512
"""Tokens in one step of a long prompt, over all rows. A step's values then stay in the L3 cache,
and attention never meets the keys of later steps."""
LEAST_PROMPT_CHUNK = 32
"""Tokens of each row in such a step, however large the batch."""
TOKENS_CHECKED_AHEAD = 128
"""Steps of one token whose size conditions and limits are checked at once."""
LONGEST_ASSUMED_TEXT = 1 << 20
"""Tokens that plans are made ready for, if the model has no limit of its own."""
LEAST_SPARE_TOKENS, SPARE_TOKEN_SHARE = 256, 8
"""Room beyond a text in its key-value cache: this many tokens, or one part in this many of the
text. Most replies then need no larger one."""
KEPT_CONVERSATIONS = 4
"""Key-value caches that a model keeps between calls, if that many have run at once. Estimate."""

# Embeddings.

USUAL_EMBEDDED_SIZES = (16, 32), (1, 32)
"""Texts and their tokens that `encode` is planned for: many sentences, and one query."""
EMBEDDED_TOKENS = 1024
"""Tokens at which a batch of texts is full. On a Zen 5, MiniLM in int8 takes 24 us a token in a
batch of 256, 21 us in one of 1,024, and 23 us in one of 2,048."""
PADDING_WORTH_A_CALL = 24
"""Tokens of padding that take as long as one more call, which reads every weight. Measured on
MiniLM in int8: 16, and more for a shape that is new."""
TEXTS_SORTED_TOGETHER = 4096
"""Texts that are tokenised and sorted by length at once. More would only take memory. Estimate."""
