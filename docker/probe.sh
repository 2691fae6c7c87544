#!/bin/sh
# branchwise-probe URL: succeeds if it answers 200. The images have no curl.
exec python -c 'import sys, urllib.request as web; web.build_opener(web.ProxyHandler({})).open(sys.argv[1], timeout=10)' "$1"
