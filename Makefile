PYTHON ?= python3

.PHONY: demo test

# Each target has a virtualenv of its own, made again when the metadata changes.
.venv-demo/ready: setup.cfg
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

.venv-test/ready:
	$(PYTHON) -m venv .venv-test
	.venv-test/bin/pip install --quiet tox
	touch $@

demo: .venv-demo/ready
	.venv-demo/bin/python -m examples.demo $(FOLDER)

test: .venv-test/ready
	.venv-test/bin/tox -e lint,py
