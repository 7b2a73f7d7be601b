PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
ONE_THREAD := OMP_NUM_THREADS=1 MPLBACKEND=Agg
PYTEST := pytest -q -n auto --dist worksteal
WHEEL_TESTS ?= tests
NEWEST := $(CURDIR)/.venv-newest/bin

.PHONY: demo test lab docs readme dist test-wheel test-installs

demo: .venv/.library
	.venv/bin/lbi demo

test: .venv/.development
	.venv/bin/ruff check
	.venv/bin/mypy
	@before=$$(mktemp -d) && cp -R lbi_nb $$before && .venv/bin/nbdev_export \
		&& diff -r -x __pycache__ $$before/lbi_nb lbi_nb && rm -r $$before \
		|| { echo "lbi_nb did not match the notebooks; it has been exported again."; exit 1; }
	$(ONE_THREAD) .venv/bin/nbdev_test
	$(ONE_THREAD) .venv/bin/$(PYTEST)

lab: .venv/.development
	.venv/bin/jupyter lab nbs

# These two need Quarto on the PATH.
docs: .venv/.development
	rm -rf _proc _docs
	.venv/bin/nbdev_proc_nbs  # nbdev_docs would also rewrite README.md
	quarto render _proc --quiet && mv _proc/_docs _docs
	LBI_SITE=_docs .venv/bin/pytest -q tests/test_site.py

readme: .venv/.development
	.venv/bin/nbdev_readme
	sed -i.bak -E 's|\]\(([0-9][a-z0-9_/]*\.ipynb)|](nbs/\1|g' README.md && rm README.md.bak  # links from the root

dist: .venv/.development
	rm -rf dist
	.venv/bin/python -m build --quiet
	.venv/bin/twine check --strict dist/*

# The next two install as a user would: with the newest dependencies, and no nbdev.
test-wheel: dist $(NEWEST)/python
	$(NEWEST)/pip install --quiet --no-compile --upgrade fastai fastcore pytest pytest-xdist hypothesis dist/*.whl
	$(NEWEST)/pip install --quiet --force-reinstall --no-deps dist/*.whl
	$(ONE_THREAD) $(NEWEST)/$(PYTEST) $(WHEEL_TESTS)

test-installs: dist $(NEWEST)/python
	set -e; for package in dist/*.whl dist/*.tar.gz git+file://$(CURDIR); do \
		$(NEWEST)/pip uninstall --quiet --yes lbi-nb; $(NEWEST)/pip install --quiet $$package; \
		(cd $$(mktemp -d) && $(NEWEST)/lbi demo); \
	done

.venv/bin/python $(NEWEST)/python:
	$(PYTHON) -m venv $(@:%/bin/python=%)

.venv/.library: settings.ini setup.py | .venv/bin/python
	.venv/bin/pip install --quiet --no-compile --editable .
	touch $@

.venv/.development: settings.ini setup.py | .venv/bin/python
	.venv/bin/pip install --quiet --no-compile --editable '.[dev,bench,cluster,onnx]'
	touch $@ .venv/.library
