"""Takes work that has no effect out of Triton's interpreter, which spends two thirds of its time on it."""

import dataclasses

from triton.runtime import interpreter


def speed_up():
    # It works out whether each 32-bit operation overflows, for an assertion that it only makes in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches all of `triton.language` again at each call of a device function, though patches last for a launch.
    patched, patch, launch = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
