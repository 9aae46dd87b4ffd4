"""Every size, count and time that a host, a record or a user's file may not exceed."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

# Text and settings
TEXT_CHARS = 300
SETTINGS_BYTES = 64 * KIB  # A policy, a user's own models, or a fleet's settings.
TOML_DOTS_A_LINE = 64  # TOML's reader takes the square of a dotted key's length. A setting has one.
OWN_MODELS = 200
REPLACED_BYTES = (
    256 * MIB
)  # Read of an output file that exists, to tell whether it is an earlier one of ours.

# Reaching a host
TARGET_CHARS = 8 * KIB
SSH_CONNECT_S = 15
SHELL_START_S = 30  # From starting a transport to a shell that answers.
PROMPT_S = 10  # Of that, the silence after which a terminal that shows no prompt is typed at.
WORKER_START_S = 60  # From there to a worker that serves.
START_TEXT_BYTES = 1 * MIB  # Banners and a shell's start-up text.
KEPT_TEXT_BYTES = 8 * KIB  # The end of that text, kept to explain a failure.
FRAME_HEADER_BYTES = 1 * MIB  # A reply's JSON. Each request sets the limit of its reply's body.
UNANSWERED_REQUESTS = 10_000  # Each is remembered, so that its late reply can be told from a forged one.
UNREAD_BYTES = 4 * MIB  # A host's output that is stamped and kept while the verifier is busy.
CATCH_UP_S = 10  # After a deadline, to read what of that came before it.
HANG_UP_S = 2  # How long a transport has to end by itself before it is killed.
SIMULATED_WAIT_S = 60  # The real time that a simulated host may take, however short its modelled deadline.

# Records. A check of 64 cards holds about 130 MB of blobs; a week of watching, some 100,000 rounds.
RECORD_ENTRIES = 5_000_000
RECORD_ENTRY_BYTES = 4 * MIB
RECORD_NESTING = 32
RECORD_LOG_BYTES = 4 * GIB
RECORD_CLAIMS = 100_000
RECORD_BLOBS = 500_000
RECORD_BLOB_BYTES = 256 * MIB
RECORD_BYTES = 32 * GIB
RECORD_DIRECTORY_BYTES = 64 * MIB
RECORD_INFLATION = 32
RECORD_INFLATION_SLACK_BYTES = 16 * MIB
CHECKPOINT_BYTES = 128 * KIB  # C2SP asks for room for 16 signatures of 5 KB.
KEY_FILE_BYTES = 256 * KIB

# What a stranger's record may ask of `verify`, in estimated core-seconds: a base, and more by its size.
WORK_S = 60
WORK_S_A_MIB = 200  # A check asks for 3, or 90 under a profile that the emulator has no fast path for.
BENCH_WORK_S = 300  # A rebuild on the CPU asks for 140 in a few kilobytes.
WATCH_WORK_S_A_MIB = 1500  # A lottery asks for about 400: each winner is a few bytes, and a whole leaf.
RECORD_READINGS = 32  # Times that its members are read over; real records take under 10.
RECORD_READING_SLACK_BYTES = 64 * MIB

# Challenges. The largest hosts have 72 cards; an H200 has 18 million chunks, and 20,000 waves a round.
HOST_CARDS = 128
REDUCTION_PARENTS = 1 + HOST_CARDS
CARD_SMS = 2048
CARD_MIB = 2 << 20
ROUND_PARTS = 1 << 17  # Bands, panels, waves or lanes.
ROUND_DRAWS = 2048
TABLE_CHUNKS = 1 << 28
BAD_CHUNKS = 16
RIVAL_DESIGNS = 16
PREPARE_S = 300  # Loading libraries, compiling, and building a table.
ANSWER_S = 60  # Any other request that is not timed.
CARD_LINKS = 256  # Lanes of PCIe, or NVLinks.
LINK_PAIR_S = 1  # More than ANSWER_S, for each pair of cards. Through two x1 risers a pair takes about that.
HEALTH_S = 15
HEALTH_SAMPLES = 1 << 20
HEALTH_COUNT = 1 << 53  # What every reader of JSON holds exactly.
HEALTH_XIDS = 32

# Dies. An H100's reading has 43 KB, and its races take under a second.
READING_S = 30
READING_BYTES = 512 * KIB
READING_LINE_BYTES = 1 * MIB
READINGS = 1_000_000  # In one file.
EVALUATED_READINGS = 2000  # Every pair is scored.
CARD_NAME_CHARS = 80
DATABASE_WAIT_S = 60  # For another writer to finish.
LEAK_BYTES = 1 * MIB  # One signature of an operator's output.

# Watches. An H100's round of a minute has 100 million hashes or 2 million chains.
WATCH_S = 366 * 86400
WATCH_ROUND_S = 120
ROUND_HASHES = 1 << 40
VDF_DELAY = 1 << 20
VDF_CHAINS = 1 << 26
LOTTERY_DIFFICULTY = 32
LOTTERY_WINNERS = 1 << 17
ALARM_COMMAND_S = 60
WATCH_SET_UP_S = 30  # To prepare the cards. Any longer counts as time that was not watched.
WATCH_OPENING_S = 2  # And a second a card, for a vdf proof on the host's CPU. The rest of a wait is a gap.

# Probes. One makes 13 calls, no side over 16,384, and its profile has 4 KB.
PROBE_CALLS = 32
PROBE_SIDE = 1 << 15
PROBE_JOBS = 3 * PROBE_CALLS  # In one round trip.
PROFILE_BYTES = 64 * KIB

# Pages, which a phone must open whatever the size of the record or the fleet.
PAGE_TEXT_CHARS = 2000
PAGE_SECTIONS = 2 * HOST_CARDS
PAGE_ROWS = 200  # Of one table, or of the findings.
PAGE_CLAIMS = 200
PAGE_ENTRIES_A_CLAIM = 30
PAGE_ENTRIES = 1600
PAGE_HOSTS = 500
NAMED_HOSTS = 10  # In what `fleet` prints.
PAGE_FINDINGS_A_HOST = 16

# A fleet
HOSTS_FILE_BYTES = 256 * MIB
HOSTS_FILE_LINES = 2_000_000  # A spreadsheet can save a million empty rows.
HOSTS_LINE_CHARS = 64 * KIB  # Less the space at its ends. A spreadsheet has at most 16,384 columns.
HOSTS_LINE_WORDS = 64  # Before its target ends. A pasted ssh command has a dozen.
FLEET_JOBS = 256  # Each costs three of the usual 1,024 descriptors.
FLEET_LOOKUP_CARDS = 1000  # Enrolled cards that a listing's dies are held against, besides its own.

# Receipts. These keep a receipt small. A step of GPT-2 calls some 2,000 operators.
RECEIPT_FILES = 500  # Files past these go unnamed, and are bound by one hash.
RECEIPT_OTHER_FILES = 100  # Named among those that workers read, and among those that the run made.
RECEIPT_OUTPUTS = 500  # Files that a run wrote past these go unnamed, and are bound by one hash.
RECEIPT_MARKS = 2048  # Place a difference among the values that a script read. Each takes some 10 bytes.
RECEIPT_MODEL_CALLS = 1000  # The first, whose results have a tag of 3 bytes.
OUTPUT_TEXT_BYTES = 1 * MIB  # Of a file in which a changed word is placed.
PLACED_TEXT_BYTES = 8 * MIB  # Of all such files of one run.
COMPARED_OUTPUTS = 16  # Of a receipt's files, that one which differs is searched for its change.
EARLIER_OUTPUT_BYTES = (
    256 * MIB
)  # A larger file from before the last step is a checkpoint, and is not hashed.
RANKS = 64
RANK_GRACE_S = 10  # After one rank's end, for the others to tell of the steps that all have taken.
RECEIPT_VARIABLES = 100  # Of the environment.
RECEIPT_SAVED_WEIGHTS = 32  # The latest files of weights that a run wrote.
RECEIPT_ARGUMENT_CHARS = 100_000
WEIGHTS_CONFIG_BYTES = 16 * MIB  # A classifier's config lists its labels.
RECEIPT_CALLS = 10_000  # Operators traced in the first step.
CONFIRMING_S, CONFIRMING_SHARE = (
    60,
    0.1,
)  # A run may spend this, and this share of its time, confirming kernels.
CONFIRMED_BYTES = 8 * GIB  # The arguments of one stock call that are copied to the host, to confirm it.
CONFIRMED_SCORES = 1 << 28  # Of one group of heads, which is what a CPU redoes of an attention.
INSPECTED_BYTES = 512 * MIB  # Of one tensor in a trial on stock kernels. The weights may be four times this.
INSPECTED_CALLS = 64  # Of a model, after which a script that has made no optimizer is stopped.
INSPECTING_BYTES = 10 * GIB  # All the memory of that trial.
WATCHED_STEPS = 32  # In these a card's stock calls are confirmed. Later ones cost a run nothing.
WATCHED_CALLS = 256  # And in these calls of a model, while a script has no optimizer.
RECEIPT_SIGNATURES = 8192  # Of different stock calls. Each takes 6 bytes.
RECEIPT_ORDERS = 1000  # Of products that cuBLAS adds in an unusual order. Each takes some 80 bytes.
COMMAND_CHARS = 8 * KIB  # A script and its arguments, as shown to whoever replays them.
WEIGHTS_HEADER_BYTES = 100 * MIB  # As in safetensors itself.
STATE_MANIFEST_BYTES = 256 * MIB  # About 20 bytes for each value that a script reads between two states.
CLUSTER_CONNECT_S = 10

# Benchmarks. One has 20 workloads, none over 16,384 a side, and a spell of a soak has 30 samples.
BENCH_SIDE = 16384
BENCH_WORKLOADS = 64
BENCH_BATCHES = 64
BENCH_DRAWS = 256
BENCH_FAULTS = 1024  # Listed for one output, or one spell.
BENCH_DISPUTES = 2  # Bands of one output that a card must show because other cards have other bits.
BENCH_READ_BANDS = 16
SOAK_S = 24 * 3600
SOAK_SAMPLES = 1024
REBUILD_WORK = 1 << 37  # Operations that a CPU spends on one output: all of a product of 4,096 a side.
REBUILD_ELEMENTS = 1 << 24
OWN_SIDE = 1 << 20
OWN_PRODUCTS = 1 << 32  # What the CPU redoes of a user's own product.
