"""The files, names and messages of PyTorch that this package matches as text.

None of them is a stable interface, and a match that stops working fails silently: a finding merely gets a
worse cause or loses its note. So they are all here, and tests/oracles/test_torch_facts.py looks for each in
the installed torch. The backward nodes whose saves go unused are a table of their own, with its own test, in
analysis/findings/node_state.py.

Traces are analysed on machines without torch, so this module must not import it.
"""

from typing import NamedTuple

Version = tuple[int, int]


class Code(NamedTuple):
    """A part of torch's Python source."""

    path: str  # inside the torch package; a folder ends in "/"
    functions: tuple[str, ...] = ()  # if any, only the functions with these names

    def holds(self, file: str, function: str) -> bool:
        """`file` is the whole path of one of torch's files."""
        inner = file.rpartition("/torch/")[2]
        in_path = inner.startswith(self.path) if self.path.endswith("/") else inner == self.path
        return in_path and (not self.functions or function in self.functions)


class Text(NamedTuple):
    """A name or a phrase, and a pattern for the file of torch in which the test must find it."""

    text: str
    path: str
    since: Version = (2, 6)


_LIBRARY = "lib/libtorch_cpu.so"

# Autograd, and the errors that it raises.
AUTOGRAD_API = Code("autograd/__init__.py")
ENGINE_CALL = Code("autograd/graph.py", ("_engine_run_backward",))
BACKWARD_CALL = Code("autograd/__init__.py", ("backward", "grad"))
CUSTOM_FUNCTION = Code("autograd/function.py")
CUSTOM_FUNCTION_APPLY = Code("autograd/function.py", ("apply",))
FORWARD_CLASS = Text("_forward_cls", "autograd/function.py")
GRAD_MODE_DECORATOR = Code("utils/_contextlib.py")  # later releases name its frame after the mode
INITIALIZERS = Code("nn/init.py")  # they all write under `no_grad`
GRAD_MODE_SWITCHES = tuple(
    Text(name, "autograd/grad_mode.py") for name in ("no_grad", "inference_mode", "set_grad_enabled")
)
SAVE_MODIFIED_ERROR = "modified by an inplace operation"
VIEW_MODIFIED_ERROR = "has been modified inplace"
FREED_GRAPH_ERROR = "backward through the graph a second time"
REENTRANT_GRAD_ERROR = "compatible with .grad()"
LEAF_WRITE_ERROR = "a leaf Variable that requires grad"
LEAF_VIEW_WRITE_ERROR = "a view of a leaf Variable that requires grad"
VIEW_WRITE_ERROR = "is being modified inplace"
READY_TWICE_ERROR = Text("Expected to mark a variable ready only once", _LIBRARY)
FREED_STORAGE_ERRORS = (
    Text("out of bounds for storage of size", _LIBRARY),
    Text("its data is not allocated yet", _LIBRARY),
)
# Each with the reason that a trace gives for it.
INFERENCE_ERRORS = {
    Text("Inference tensors cannot be saved for backward", _LIBRARY): "save",
    Text("Inplace update to inference tensor outside InferenceMode", _LIBRARY): "write",
    Text("Setting requires_grad=True on inference tensor", "lib/libc10.so"): "requires_grad",
}
OVERLAP_ERRORS = {
    Text("more than one element of the written-to tensor refers to a single", _LIBRARY): "self_overlap",
    Text("some elements of the input tensor and the written-to tensor refer", _LIBRARY): "input_overlap",
}
BACKWARD_HOOK_FUNCTION = Text("BackwardHookFunction", "nn/modules/_functions.py")

# Activation checkpoints. The reentrant kind recomputes in `backward`, and the other in `recompute_fn`.
CHECKPOINT = Code("utils/checkpoint.py")
CHECKPOINT_RECOMPUTATION = Code("utils/checkpoint.py", ("backward", "recompute_fn"))
REENTRANT_CHECKPOINT_BACKWARD = Code("utils/checkpoint.py", ("backward",))
REENTRANT_CHECKPOINT_CALL = Text("CheckpointFunction.apply", "utils/checkpoint.py")
CHECKPOINT_OPTIONS = tuple(  # any other keyword is for the checkpointed function
    Text(name, "utils/checkpoint.py")
    for name in (
        "use_reentrant",
        "preserve_rng_state",
        "context_fn",
        "determinism_check",
        "debug",
        "early_stop",
    )
)
CHECKPOINT_ERROR = Text("CheckpointError", "utils/checkpoint.py")
# A selective checkpoint keeps results in wrappers, which check them when its handler gives them out again.
CACHE_MODIFIED_ERROR = Text("selective activation checkpoint has been mutated", CHECKPOINT.path)
CACHE_CHECK = Code(CHECKPOINT.path, ("get_val",))
CACHE_VARIABLES = tuple(Text(name, CHECKPOINT.path) for name in ("val", "version", "func"))
RECOMPUTATION_ERRORS = tuple(
    Text(phrase, "utils/checkpoint.py")
    for phrase in (
        "have different metadata",
        "A different number of tensors was saved",
        "trying to save more tensors",
        "An error happened while unpacking tensors",  # with debug=True, in place of each of the others
    )
)

# Common errors that no finding explains. Of a message, a trace keeps only these words and those above.
OTHER_ERRORS = (
    *(
        Text(phrase, _LIBRARY)
        for phrase in (
            "does not require grad and does not have a grad_fn",
            "mat1 and mat2 shapes cannot be multiplied",
            "mat1 and mat2 must have the same dtype",
            "must match the size of tensor b",
            "is invalid for input of size",
            "index out of range in self",
            "Expected all tensors to be on the same device",
            "Expected to have finished reduction in the prior iteration",
            "Connection closed by peer",
            "Timed out waiting",
        )
    ),
    Text("grad can be implicitly created only for scalar outputs", "autograd/__init__.py"),
    Text("Error(s) in loading state_dict", "nn/modules/module.py"),
)

# Modules, and the wrappers whose attribute is left out of a module's name.
LAYERS = Code("nn/modules/")
LAYERS_WITH_A_MODE = (Code("nn/modules/dropout.py"), Code("nn/modules/batchnorm.py"))
MODULE_CALL = Code("nn/modules/module.py", ("_call_impl",))
MODULE_ENTRY = Code(MODULE_CALL.path, ("_call_impl", "_wrapped_call_impl"))  # Dynamo may swallow the first
INPLACE_ARGUMENT = Text("inplace", "nn/functional.py")
INPLACE_ATTRIBUTE = Text("self.inplace", "nn/modules/activation.py")
SUBMODULES = Text("_modules", "nn/modules/module.py")
PARAMETERS = Text("_parameters", "nn/modules/module.py")
BUFFERS = Text("_buffers", "nn/modules/module.py")
SCRIPTED_MEMBERS = tuple(Text(name, "jit/_script.py") for name in ("OrderedDictWrapper", "OrderedModuleDict"))
WRAPPER_ATTRIBUTES = (
    Text("_orig_mod", "_dynamo/eval_frame.py"),
    Text("_fsdp_wrapped_module", "distributed/fsdp/_common_utils.py"),
    Text("_checkpoint_wrapped_module", "distributed/algorithms/_checkpoint/checkpoint_wrapper.py"),
)
WRAPPERS_OF_MODULE = (  # these keep the model as `self.module`
    Text("DistributedDataParallel", "nn/parallel/distributed.py"),
    Text("DataParallel", "nn/parallel/data_parallel.py"),
)

# Optimizers. Every subclass's `step` is called through the one wrapper.
OPTIMIZER_STEP = Code("optim/", ("step",))
OPTIMIZER_STEP_WRAPPER = Code("optim/optimizer.py", ("wrapper",))
OPTIMIZER_CLOSURE = Text("closure", "optim/optimizer.py")
GRADIENT_CLIPPING = Code("nn/utils/clip_grad.py")
LR_SCHEDULER = Code("optim/lr_scheduler.py")

# torch.distributed, and other processes.
COLLECTIVES = (Code("distributed/distributed_c10d.py"), Code("distributed/_functional_collectives.py"))
COLLECTIVE_NAMESPACES = (
    Text("c10d::", _LIBRARY),
    Text("_c10d_functional", "distributed/_functional_collectives.py"),
    Text("symm_mem", "distributed/_symmetric_memory/__init__.py"),
)
FSDP = Code("distributed/fsdp/")
WORK_WAIT = Text("wait", "_C/_distributed_c10d.pyi")
FUNCTIONAL_WAIT = Code("distributed/_functional_collectives.py", ("wait_tensor",))
DDP_BUFFER_SYNC = Code(
    "nn/parallel/distributed.py", ("_sync_buffers", "_sync_module_buffers", "_default_broadcast_coalesced")
)
DDP = Code("nn/parallel/distributed.py")
DDP_CONSTRUCTOR = Code(DDP.path, ("__init__",))
DDP_JOIN_BROADCAST = Code(DDP.path, ("_sync_final_model",))
DDP_GROUP = Text("process_group", DDP.path)
DDP_IGNORED = Text("parameters_to_ignore", DDP.path)
DTENSOR_MODULE = "torch.distributed.tensor"
DTENSOR_LOCAL = Text("_local_tensor", "distributed/tensor/_api.py")
DTENSOR_SPEC = Text("_spec", DTENSOR_LOCAL.path)
DDP_BROADCAST_BUFFERS = Text("broadcast_buffers", "nn/parallel/distributed.py")
DDP_FORWARD_SYNC_BUFFERS = Text("forward_sync_buffers", "nn/parallel/distributed.py", since=(2, 13))
ELASTIC_RUN_ID = Text("TORCHELASTIC_RUN_ID", "distributed/elastic/agent/server/local_elastic_agent.py")
ELASTIC_RESTART_COUNT = Text("TORCHELASTIC_RESTART_COUNT", ELASTIC_RUN_ID.path)
ELASTIC_SIGNAL_ERROR = Text("SignalException", "distributed/elastic/multiprocessing/api.py")
# The last argument of the function that a child of `spawn` runs is the file for the traceback of its error.
SPAWN_MODULE = "torch.multiprocessing.spawn"
# An error that passes through these is that of a launcher, which has only started the ranks.
LAUNCHERS = (
    Code("distributed/run.py"),
    Code("distributed/launcher/"),
    Code("multiprocessing/spawn.py", ("join",)),
)
DATA_LOADER_MODULE = "torch.utils.data"
DATA_LOADER_WORKER_INFO = Text("get_worker_info", "utils/data/__init__.py")

# Operators, and Python code that runs inside one.
OWN_NAMESPACE = Text("aten::", _LIBRARY)
OPERATOR_CALL = Code("_ops.py")
CUSTOM_OPERATOR = Code("_library/custom_ops.py")
# Custom operators and compiled graphs call these before they write.
VERSION_INCREMENTS = tuple(
    Code(path, ("increment_version",)) for path in ("autograd/graph.py", CUSTOM_OPERATOR.path)
)
TENSOR_PROTOCOLS = (Text("__torch_function__", "_tensor.py"), Text("__torch_dispatch__", "_tensor.py"))
FLATTEN_METHOD = Text("__tensor_flatten__", "utils/_python_dispatch.py")
DISPATCH_HANDLER = TENSOR_PROTOCOLS[1]
OFFER_TO_HANDLER = Code("overrides.py", ("handle_torch_function",))
# The frames that may lie between a call and its `__torch_function__` or `__torch_dispatch__`.
HANDLER_ENTRIES = (
    OFFER_TO_HANDLER,
    Code("_compile.py", ("inner",)),
    Code("_dynamo/eval_frame.py", ("_fn",)),
    GRAD_MODE_DECORATOR,
)
# What a tensor's `__setitem__` writes with.
SUBSCRIPT_STORE_OPERATORS = tuple(
    Text(f"aten::{name}", _LIBRARY) for name in ("copy_", "fill_", "index_put_", "_index_put_impl_")
)
BATCH_NORM_OPERATORS = Text("batch_norm", _LIBRARY)  # a part of the name of each
EMBEDDING_RENORM_OPERATOR = Text("aten::embedding_renorm_", _LIBRARY)
# In-place methods that replace every value, so that dropping the underscore is no fix.
FILLING_METHODS = tuple(
    Text(name, "_C/__init__.pyi")
    for name in (
        *("bernoulli_", "cauchy_", "copy_", "exponential_", "fill_", "fill_diagonal_", "geometric_"),
        *("log_normal_", "normal_", "random_", "resize_", "resize_as_", "set_", "uniform_", "zero_"),
    )
)
# In-place methods with no function of the same name, so that `a.add_(b)` writes to `a` whatever `a` is.
ONLY_METHODS = (
    *("add_", "addcdiv_", "addcmul_", "addmm_", "baddbmm_", "copy_", "div_", "index_add_", "index_copy_"),
    *("index_fill_", "lerp_", "masked_fill_", "masked_scatter_", "mul_", "pow_", "scatter_", "scatter_add_"),
    "sub_",
)

# torch.compile and torch.fx.
DYNAMO_ENTRY = Code("_dynamo/eval_frame.py")
DYNAMO_DISABLED = Code("_dynamo/eval_frame.py", ("_fn",))  # runs a function with Dynamo switched off
GRAPH_RUNTIMES = (Code("_functorch/aot_autograd.py"), Code("_functorch/_aot_autograd/"), Code("_inductor/"))
COMPILED_FUNCTION = Text("CompiledFunction", "_functorch/_aot_autograd/runtime_wrappers.py")
DYNAMO_RESUME_PREFIX = Text("torch_dynamo_resume_in", "_dynamo/resume_execution.py")
DYNAMO_CALLEE_PREFIXES = (
    Text("__compiled_fn", "_dynamo/*.py"),
    Text("__resume_at_", "_dynamo/symbolic_convert.py"),
)
DYNAMO_RULES_MODULE = "torch._dynamo.trace_rules"
DYNAMO_RULES = Text("get_torch_obj_rule_map", "_dynamo/trace_rules.py")
GRAPH_MODULE = Text("GraphModule", "fx/graph_module.py")
FX_FILE_PREFIXES = (
    Text("<eval_with_key>", "fx/graph_module.py"),
    Text("fx_generated_", "fx/graph_module.py", since=(2, 10)),
)

# From a running graph to the one that Dynamo captured, and what the nodes of that keep.
WRAPPED_FUNCTION = Text("fn", DYNAMO_DISABLED.path)
WRAPPED_ARGUMENTS = Text("args", DYNAMO_DISABLED.path)
GRAPH_METHOD = Text("zero_grad", "_functorch/aot_autograd.py")
NODE_TRACE_KEY = Text("stack_trace", "_dynamo/output_graph.py")
NODE_VALUE_KEY = Text("example_value", "_dynamo/output_graph.py")
NODE_MODULE_KEYS = (
    Text("nn_module_stack", "_dynamo/output_graph.py"),
    Text("fwd_nn_module_stack", "_functorch/_aot_autograd/utils.py"),
)
GRAD_MODE_SETTER = Text("_set_grad_enabled", "_C/__init__.pyi")
DATA_GETTER = Text("_get_data_attr", "_dynamo/variables/tensor.py")
RAW_SAVE_PREFIX = Text("_raw_saved_", "lib/libtorch_python.so")
IS_ALIAS_OF = Text("_is_alias_of", "lib/libtorch_python.so")
OPERATOR_SCHEMA = Text("_schema", "_ops.py")
REQUIRES_GRAD_METHOD = Text("requires_grad_", "_C/__init__.pyi")
# Parts of the names of writes that choose their elements.
SELECTING_WORDS = tuple(
    Text(word, _LIBRARY) for word in ("index", "masked", "scatter", "put", "diagonal", "tril", "triu")
)

# From a compiled graph's backward node to its backward graph.
LAZY_BACKWARD = Text("_lazy_backward_info", COMPILED_FUNCTION.path)
BACKWARD_MODULE = Text("bw_module", COMPILED_FUNCTION.path)
COMPILED_FORWARD = Text("compiled_fw", COMPILED_FUNCTION.path)
COMPILED_BACKWARD = Text("compiled_bw", COMPILED_FUNCTION.path)
SAVED_SIZES = Text("num_symints_saved_for_bw", COMPILED_FUNCTION.path)  # they come before the saved tensors
GRAPH_METADATA = Text("metadata", COMPILED_FUNCTION.path)
GRAPH_INPUTS = Text("input_info", COMPILED_FUNCTION.path)
GRAPH_SUBCLASSES = Text("maybe_subclass_metadata", COMPILED_FUNCTION.path)
GRADIENT_INPUT_PREFIX = Text("tangents", "_functorch/partitioners.py")
INDUCTOR_LISTING = Text("inductor_post_grad_graph_str", "_inductor/output_code.py", since=(2, 8))
VIEW_OPERATORS = tuple(
    Text(f"aten::{name}", _LIBRARY)
    for name in (
        *("_unsafe_view", "alias", "as_strided", "detach", "diagonal", "expand", "permute", "reshape"),
        *("select", "slice", "split", "split_with_sizes", "squeeze", "t", "transpose", "unbind", "unfold"),
        *("unsqueeze", "view"),
    )
)

# Tracing on fake tensors.
RUN_NODE = Code("fx/interpreter.py", ("run_node",))
ANOMALY_TRACE_KEY = Text("traceback_", "include/torch/csrc/autograd/python_anomaly_mode.h")
DYNAMO_CONVERSION = Code("_dynamo/convert_frame.py")
BACKEND_CALL = Code("_dynamo/output_graph.py", ("call_user_compiler",))
DYNAMO_CONFIG_MODULE = "torch._dynamo.config"
SUPPRESS_ERRORS = Text("suppress_errors", "_dynamo/config.py")

# Operators that take their deterministic kernel only where a missing one would be an error.
ATTENTION_BACKWARDS = tuple(
    Text(f"{prefix}_{kernel}_attention_backward", "include/ATen/RegistrationDeclarations.h")
    for prefix in ("", "_scaled_dot_product")
    for kernel in ("flash", "efficient")
)

# Backward nodes that can make the first NaN, by the start of their names.
ROOT_NODES = ("Sqrt", "Rsqrt", "Pow")
LOGARITHM_NODES = ("Log", "Xlogy")
DIVISION_NODES = ("Div", "Reciprocal")
BOUNDED_DOMAIN_NODES = ("Acos", "Asin", "Atanh")
OVERFLOWING_NODES = ("Exp", "Mul")
SOFTMAX_NODES = ("Softmax", "LogSoftmax", "Logsumexp", "ScaledDotProduct", "SafeSoftmax")

# What backward nodes call their saves, and what a report calls them.
SAVE_ROLES = {
    "self": "input",
    "result": "output",
    "result0": "output",
    **{role: role for role in ("input", "output", "weight", "bias", "indices", "index", "mask", "target")},
    **{role: role for role in ("query", "key", "value")},
}
