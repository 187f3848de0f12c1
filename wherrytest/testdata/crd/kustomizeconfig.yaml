nameReference: []
