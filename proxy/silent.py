"""A logger that says nothing.

aiohttp logs a malformed request along with its offending line, which may hold a key.
"""

import logging

SILENT = logging.Logger("think-proxy", logging.CRITICAL + 1)
