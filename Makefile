PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: demo test lab docs readme

demo: .venv/.library
	.venv/bin/lbi demo

test: .venv/.development
	.venv/bin/ruff check
	.venv/bin/mypy
	@before=$$(mktemp -d) && cp -R lbi_nb $$before && .venv/bin/nbdev_export \
		&& diff -r -x __pycache__ $$before/lbi_nb lbi_nb && rm -r $$before \
		|| { echo "lbi_nb did not match the notebooks; it has been exported again."; exit 1; }
	OMP_NUM_THREADS=1 MPLBACKEND=Agg .venv/bin/nbdev_test
	OMP_NUM_THREADS=1 MPLBACKEND=Agg .venv/bin/pytest -q -n auto --dist loadfile

lab: .venv/.development
	.venv/bin/jupyter lab nbs

# These two need Quarto on the PATH.
docs: .venv/.development
	.venv/bin/nbdev_docs

readme: .venv/.development
	.venv/bin/nbdev_readme

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/.library: settings.ini setup.py | .venv/bin/python
	.venv/bin/pip install --quiet --editable .
	touch $@

.venv/.development: settings.ini setup.py | .venv/bin/python
	.venv/bin/pip install --quiet --editable '.[dev,bench,cluster]'
	touch $@ .venv/.library
