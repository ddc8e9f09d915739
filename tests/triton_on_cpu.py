"""Stand-ins for `jax_triton.triton_call`, which needs a GPU: one interprets, and one only compiles.

`python -m tests.triton_on_cpu` compiles every kernel for Turing, Ampere and Ada. It needs its own
process, since Triton settles on import whether it interprets.
"""

import functools
import sys
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode as jd

_NAMES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "int32": "i32"}
_NAMES |= {"uint32": "u32", "int16": "i16"}
_ONE_AT_A_TIME = threading.Lock()  # The interpreter patches Triton's modules as it runs.


def interpret(*inputs, kernel, out_type, grid, num_warps, backend_options, **static):
    import triton.language as tl
    from triton.runtime import interpreter

    class Executor(interpreter.GridExecutor):
        def _init_args_hst(self, args, kwargs):
            return args, kwargs

        def _restore_args_dev(self, *_):
            pass

    def pointer(array):
        kind = tl.str_to_ty(f"*{_NAMES[array.dtype.name]}", None)
        return tl.tensor(interpreter.TensorHandle(np.array([array.ctypes.data], "u8"), kind), kind)

    def binary_op(builder, lhs, rhs, op, original=interpreter.InterpreterBuilder.binary_op):
        # The interpreter labels a comparison with its operands' type, so broadcasting a scalar one
        # would turn it into floats.
        result = original(builder, lhs, rhs, op)
        is_flag = result.data.dtype == bool
        return interpreter.TensorHandle(result.data, tl.int1) if is_flag else result

    def run(inputs):
        inputs = jax.tree.map(np.ascontiguousarray, inputs)
        # Junk, so that a read of what was never written shows.
        outputs = tuple(np.full(each.shape, 77, each.dtype) for each in out_type)
        with _ONE_AT_A_TIME, np.errstate(all="ignore"):
            # The interpreter would patch Triton again at every call, which takes most of its time.
            patch, unpatched = interpreter._patch_lang, mock.Mock()
            scopes = [patch(kernel.fn), patch(tl.sum.fn)]
            try:
                with (
                    mock.patch.object(interpreter, "_patch_lang", lambda _: unpatched),
                    mock.patch.object(interpreter.InterpreterBuilder, "binary_op", binary_op),
                ):
                    executor = Executor(kernel.rewrite(), kernel.arg_names, (grid,))
                    executor(*jax.tree.map(pointer, (*inputs, *outputs)), **static)
            finally:
                for scope in reversed(scopes):
                    scope.restore()
        return outputs

    return jax.pure_callback(run, out_type, inputs)


def compile_for(capability, *inputs, kernel, out_type, grid, num_warps, backend_options, **static):
    import triton
    from triton.backends.compiler import GPUTarget

    arrays = (*inputs, *out_type)
    types = jax.tree.map(lambda array: f"*{_NAMES[np.dtype(array.dtype).name]}", arrays)
    signature = dict(zip(kernel.arg_names, types, strict=False)) | dict.fromkeys(
        static, "constexpr"
    )
    paths = [tuple(key.idx for key in path) for path, _ in jax.tree.leaves_with_path(arrays)]
    aligned = {path: [["tt.divisibility", 16]] for path in paths}
    compiled = triton.compile(
        triton.compiler.ASTSource(kernel, signature, static, aligned),
        GPUTarget("cuda", capability, 32),
        {"num_warps": num_warps, **backend_options},
    )
    assert f".target sm_{capability}" in compiled.asm["ptx"] and compiled.asm["cubin"]
    assert "\n.version 8.5\n" in compiled.asm["ptx"]  # Colab's ptxas, 12.8, reads up to 8.7.
    assert compiled.metadata.shared <= 48 * 1024  # What every one of these GPUs gives a program.
    print(capability, kernel.__name__)
    return tuple(jnp.zeros(each.shape, each.dtype) for each in out_type)


def every_kernel(capability, logits):
    key, options = jax.random.key(0), {"implementation": "triton"}
    params = jd.SamplingParams(temperature=0.7, top_k=50, top_p=0.9, min_p=0.01)
    history = jd.history_init([[0]] * 2, 1, vocab_size=logits.shape[2])
    edits = {
        "processors": [jd.LogitBias({5: 1.0}), jd.Penalties()],
        "history": history,
        "bitmask": jnp.ones((2, 9), int),
    }
    jd.sample(key, logits[:, 0], params, **edits, **options)
    jd.sample(key, logits[:, 0], jd.SamplingParams(typical_p=0.9), **options)
    if capability == 75:  # Top-p alone takes more warps and shared memory, of which it has least.
        jd.sample_with_logprobs(key, logits[:, 0], jd.SamplingParams(top_p=0.9), **options)
    jd.verify_chain(key, [[0]] * 2, logits[:, :1], logits, params, **options)
    jd.top_k(logits, 50, **options)
    jd.head_top_k(logits, 5, **options)


if __name__ == "__main__":
    import jax_triton

    cases = [(75, jnp.bfloat16, 151936), (80, jnp.bfloat16, 131072), (89, jnp.float16, 50257)]
    for capability, dtype, vocab in (case for case in cases if str(case[0]) in sys.argv):
        jax_triton.triton_call = functools.partial(compile_for, capability)
        jax.eval_shape(
            functools.partial(every_kernel, capability), jax.ShapeDtypeStruct((2, 2, vocab), dtype)
        )
