"""onnxruntime's SessionOptions: for the oracle, for islands, and the caller's own, which cannot be copied."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import onnxruntime as ort

QUIET = 4  # onnxruntime logs each error that it also raises
DATA_FOLDER = "session.model_external_initializers_file_folder_path"
KEEPS_PAIRS = "session.disable_double_qdq_remover"
UNIT_FUSION = "QDQSelectorActionTransformer"
UNSATURATED = "session.x64quantprecision"
# Settings for a session that only answers a question.
PROBING = {
    "graph_optimization_level": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "execution_mode": ort.ExecutionMode.ORT_SEQUENTIAL,
    "intra_op_num_threads": 1,
    "log_severity_level": QUIET,
    "enable_profiling": False,
    "optimized_model_filepath": "",
}

# Against optimizations that change results by more than rounding: docs/numerics.md.
_SAFE_ENTRIES = {KEEPS_PAIRS: "1", "session.qdq_matmulnbits_accuracy_level": "1"}
# Entries cannot be listed either. These are the ones that bear on a model in onnx's format on the CPU.
_KNOWN_ENTRIES = """
    mlas.disable_kleidiai mlas.enable_gemm_fastmath_arm64_bfloat16 mlas.qnbit.force_fp32 mlas.use_lut_gemm
    optimization.constant_folding_max_output_size_in_bytes optimization.disable_specified_optimizers
    optimization.enable_cast_chain_elimination optimization.enable_gelu_approximation
    session.allow_released_opsets_only session.disable_cpu_ep_fallback session.disable_double_qdq_remover
    session.disable_prepacking session.disable_qdq_constant_folding session.disable_quant_qdq
    session.dynamic_block_base session.enable_dq_matmulnbits_fusion session.enable_quant_qdq_cleanup
    session.force_spinning_stop session.graph_optimizations_loop_level session.inter_op.allow_spinning
    session.intra_op.allow_spinning session.intra_op.spin_backoff_max session.intra_op.spin_duration_us
    session.intra_op_thread_affinities session.qdq_matmulnbits_accuracy_level session.qdq_matmulnbits_block_size
    session.qdqisint8allowed session.set_denormal_as_zero session.strict_shape_type_inference
    session.use_device_allocator_for_initializers session.use_env_allocators session.x64quantprecision
""".split()
_locks: weakref.WeakKeyDictionary[ort.SessionOptions, threading.RLock] = weakref.WeakKeyDictionary()


def entry(options: ort.SessionOptions, key: str) -> str | None:
    try:
        return options.get_session_config_entry(key)
    except RuntimeError:
        return None


def literal_options(threads: int = 0) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = QUIET, threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # it runs once, between other work
    return options


def safe_options(options: ort.SessionOptions | None, saturates: bool) -> ort.SessionOptions:
    """The caller's options, with each safe setting that they leave open."""
    if options is None:
        options = ort.SessionOptions()
        options.log_severity_level = QUIET
    for key, value in (_SAFE_ENTRIES | ({UNSATURATED: "1"} if saturates else {})).items():
        if entry(options, key) is None:
            options.add_session_config_entry(key, value)
    return options


def options_among(saturates: bool, widens_weights: bool) -> ort.SessionOptions:
    """For one of several islands. A thread pool of its own must not spin while the next one works.

    Each has an arena too. Where those would keep dequantized weights, together they would hold the model in float.
    """
    options = safe_options(None, saturates)
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_cpu_mem_arena = not widens_weights
    return options


def without_weights(options: ort.SessionOptions) -> ort.SessionOptions:
    """New options with the same settings, as far as they can be read, and no word on where weights lie."""
    twin = ort.SessionOptions()
    with borrowed(options):
        for name, member in vars(ort.SessionOptions).items():
            if isinstance(member, property) and member.fset:
                setattr(twin, name, getattr(options, name))
    for key in _KNOWN_ENTRIES:
        if (value := entry(options, key)) is not None:
            twin.add_session_config_entry(key, value)
    return twin


@contextlib.contextmanager
def borrowed(options: ort.SessionOptions, **settings: Any) -> Iterator[None]:
    """The options with other settings for a while. Whatever opens a session with shared options does so in here."""
    with _locks.setdefault(options, threading.RLock()):
        saved = {name: getattr(options, name) for name in settings}
        try:
            for name, value in settings.items():
                setattr(options, name, value)
            yield
        finally:
            for name, value in saved.items():
                setattr(options, name, value)
