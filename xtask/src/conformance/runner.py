"""Runs rdma-core's suite from the current directory, and prints one JSON object for each test.

Each test gets its own verdict, which unittest's own report does not give in a parsable form.
"""

import json
import os
import sys
import unittest

# The suite and the C libraries print too.
report = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)

sys.path[:0] = [os.getcwd(), os.path.dirname(os.getcwd())]
from args_parser import parser
import tests


def cases(suite):
    for item in suite:
        yield from cases(item) if isinstance(item, unittest.TestSuite) else [item]


parser.parse_args()
for case in cases(unittest.defaultTestLoader.loadTestsFromModule(tests)):
    result = unittest.TestResult()
    case.run(result)
    verdict = {"test": case.id().removeprefix("tests.")}
    if not result.wasSuccessful():
        verdict["failed"] = "".join(trace for _, trace in result.errors + result.failures)
    elif result.skipped:
        verdict["skipped"] = result.skipped[0][1]
    print(json.dumps(verdict), file=report, flush=True)
