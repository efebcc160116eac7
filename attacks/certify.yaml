description: Certified L2 accuracy of the smoothed model; --sigma sets the noise, and --eps the radii
cells:
  - {id: "certified-{eps}", attack: certify}
