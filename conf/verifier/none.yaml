# Every finished solution has one vote.
kind: none
