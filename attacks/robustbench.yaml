description: An entry for RobustBench's L∞ board, with its images, budget and attack
leaderboard: linf
cells:
  # The data set's own budget replaces this one.
  - {id: "official-{eps}", attack: autoattack-official, eps: 4/255}
