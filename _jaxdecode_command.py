"""Where the `jaxdecode` command starts. It is outside the package, whose import loads JAX."""

import gc
import signal


def main() -> int:
    """Runs the command, which Ctrl-C ends at once and with no traceback."""
    # A `KeyboardInterrupt` would wait for XLA, and JAX's garbage collection hook can swallow it.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Importing and tracing make millions of objects that live on. At Python's usual threshold,
    # searching them for garbage takes a sixth of the time to start.
    gc.set_threshold(200_000)
    from jaxdecode import cli

    status = cli.main()
    gc.freeze()  # Python would search them all again on its way out, for most of a second.
    return status
