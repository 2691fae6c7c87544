# A separate model that scores finished solutions.
kind: orm
