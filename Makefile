PYTHON ?= python3
PORT ?= 8000

.PHONY: admin-demo bench chords-demo demo lowest matrix simulate slow soak test

# Each target has a virtualenv of its own, made again when the metadata changes.
.venv-demo/ready: setup.cfg
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

.venv-admin-demo/ready: setup.cfg
	$(PYTHON) -m venv .venv-admin-demo
	.venv-admin-demo/bin/pip install --quiet --editable '.[django]' django-celery-results
	touch $@

.venv-test/ready:
	$(PYTHON) -m venv .venv-test
	.venv-test/bin/pip install --quiet tox
	touch $@

demo: .venv-demo/ready
	.venv-demo/bin/python -m examples.demo $(FOLDER)

chords-demo: .venv-demo/ready
	.venv-demo/bin/python -m examples.chords $(ARGS)

admin-demo: .venv-admin-demo/ready
	.venv-admin-demo/bin/python examples/django_shop/manage.py demo --port $(PORT)

test: .venv-test/ready
	.venv-test/bin/tox -e lint,py

lowest: .venv-test/ready
	.venv-test/bin/tox -e lowest --skip-missing-interpreters false

matrix: .venv-test/ready
	.venv-test/bin/tox -m matrix

slow: .venv-test/ready
	.venv-test/bin/tox -e py -- -m slow

# These three take options in ARGS, such as: make soak ARGS="--store redis --seed 7"
bench simulate soak: .venv-test/ready
	.venv-test/bin/tox -e $@ -- $(ARGS)
