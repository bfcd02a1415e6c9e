import unittest

from site_names import spelt


class Spelling(unittest.TestCase):
    def test_capitals(self):
        assert spelt("Bücher.example") == "xn--bcher-kva.example"
