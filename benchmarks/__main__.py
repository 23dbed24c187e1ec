"""Runs the benchmarks that are named, or all of them: `python -m benchmarks engine viewer`."""

import pkgutil
import subprocess
import sys

import benchmarks

HELPERS = {"__main__", "timing"}


def main() -> None:
    topics = [module.name for module in pkgutil.iter_modules(benchmarks.__path__) if module.name not in HELPERS]
    if unknown := set(sys.argv[1:]) - set(topics):
        raise SystemExit(f"There is no benchmark {', '.join(unknown)}. Choose from {', '.join(topics)}.")
    # A process each, so that none inherits another's heap or caches.
    results = [subprocess.run([sys.executable, "-m", f"benchmarks.{topic}"]) for topic in sys.argv[1:] or topics]
    sys.exit(max(result.returncode != 0 for result in results))


if __name__ == "__main__":
    main()
