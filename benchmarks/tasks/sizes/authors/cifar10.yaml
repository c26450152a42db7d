# With the arm that the published orderings name.
arms: [erm, vat, matched]
