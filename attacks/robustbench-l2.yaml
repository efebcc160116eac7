description: An entry for RobustBench's L2 board, with its images, budget and attack
leaderboard: l2
cells:
  # The data set's own budget replaces this one.
  - {id: "official-{eps}", attack: autoattack-official-l2, eps: 0.5}
